"""Search for programs that fp4pass rewrites wrongly."""

import argparse
import contextlib
import functools
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.search import campaign
from tests.search.check import check
from tests.search.generate import generate
from tests.search.settings import quiet, searching


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.search", description=__doc__)
    add = parser.add_argument
    add("--programs", type=int, default=2000, help="how many to run (%(default)s)")
    add("--first-seed", type=int, default=0)
    add("--jobs", type=int, default=1, help="processes")
    add("--out", type=Path, default=Path("build/search"), help="for records and failing programs")
    add("--no-shrink", action="store_true", help="keep failing programs as they were generated")
    add("--summary", action="store_true", help="only add up the records in --out")
    add("--show", type=int, metavar="SEED", help="only print a seed's program")
    add("--replay", type=Path, nargs="+", metavar="FILE", help="only check these programs")
    return parser.parse_args()


def search(options):
    """Seeds whose programs torch cannot run or trace are made up for by later ones."""
    options.out.mkdir(parents=True, exist_ok=True)
    run = functools.partial(campaign.run_seed, shrinks=not options.no_shrink)
    records, done = [], 0
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((options.out / f"from_{options.first_seed}.jsonl").open("w"))
        each = map
        if options.jobs > 1:
            pool = ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork"))
            stack.callback(pool.shutdown, cancel_futures=True)
            each = pool.map
        while done < options.programs:
            first = options.first_seed + len(records)
            for record in each(run, range(first, first + options.programs - done)):
                records.append(record)
                done += bool(record["tracers"])
                print(json.dumps(record), file=log, flush=True)
                if "failure" in record:
                    path = options.out / f"seed_{record['seed']}.py"
                    path.write_text(campaign.failing_program(record))
                    print(f"{path}: {record['failure']['kind']}", flush=True)
                if len(records) % 500 == 0:
                    print(f"{done} of {options.programs} programs", flush=True)
    return records


def recorded(folder):
    """Each seed once, from the latest run that has it."""
    paths = sorted(folder.glob("*.jsonl"), key=lambda path: path.stat().st_mtime)
    records = [json.loads(line) for path in paths for line in path.read_text().splitlines()]
    return list({record["seed"]: record for record in records}.values())


def replay(path):
    with quiet():
        verdict = check(path.read_text())
    for failure in verdict.failures:
        print(f"{path}: {failure.tracer}, call {failure.call}: {failure.kind}: {failure.detail}")
    if not verdict.failures:
        print(f"{path}: right under {' and '.join(verdict.tracers) or 'no tracer: none traces it'}")
    return bool(verdict.failures)


def main(options):
    if options.replay:
        return sum(map(replay, options.replay)) > 0
    if options.show is not None:
        with quiet():
            program = generate(options.show)
        print(program.source() if program else "Eager mode cannot run this seed's program.")
        return False
    records = recorded(options.out) if options.summary else search(options)
    print(campaign.summary(records))
    return any("failure" in record for record in records)


if __name__ == "__main__":
    arguments = parse_arguments()
    with contextlib.nullcontext() if arguments.summary else searching():
        sys.exit(main(arguments))
