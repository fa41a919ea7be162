"""Running many seeds, and adding up what they found. A seed's record is plain data."""

import time
from collections import Counter, defaultdict

from tests.search.check import check
from tests.search.generate import generate
from tests.search.settings import quiet
from tests.search.shrink import shrink


def run_seed(seed, shrinks=True):
    """To be called under `searching`."""
    start = time.process_time()
    with quiet():
        program = generate(seed)
        verdict = program and check(program.source())
        if not (verdict and verdict.tracers):
            return {"seed": seed, "tracers": []}
        fused = [entry for report in verdict.reports for entry in report["fused"]]
        record = {
            "seed": seed,
            "tracers": verdict.tracers,
            "origins": sorted({*program.patterns, *program.origins}),
            "layers": sorted({x["format"] for report in verdict.reports for x in report["layers"]}),
            "fusions": sorted({name for entry in fused for name in entry["fusions"]}),
            "seconds": round(time.process_time() - start, 3),
        }
        if verdict.failures:
            found = program.source(), program.origins, verdict.failures[0]
            source, origins, failure = shrink(program, found[2]) if shrinks else found
            record["failure"] = {**failure._asdict(), "origins": origins, "source": source}
    return record


def is_rewritten(record):
    return bool(record["layers"] or record["fusions"])


def distinct_failures(records):
    """Failures are alike if they are of one kind, and shrink to the same patterns and mutations."""
    groups = defaultdict(list)
    for record in records:
        if failure := record.get("failure"):
            groups[f"{failure['kind']}: {', '.join(failure['origins'])}"].append(record)
    return groups


def failing_program(record):
    failure = record["failure"]
    where = f"Seed {record['seed']}, {failure['tracer']}, call {failure['call']}"
    return f"# {where}: {failure['kind']}\n# {failure['detail']}\n{failure['source']}"


def summary(records):
    programs = [record for record in records if record["tracers"]]
    rewritten = list(filter(is_rewritten, programs))

    def count(key, among=programs):
        return Counter(name for record in among for name in record[key])

    def listed(counts):
        return ", ".join(f"{name} {n}" for name, n in sorted(counts.items())) or "none"

    seconds = sum(record["seconds"] for record in programs) / max(len(programs), 1)
    failures, origins = distinct_failures(records), count("origins", rewritten)
    lines = [
        f"{len(programs)} programs from {len(records)} seeds, {seconds:.2f} CPU-seconds each",
        f"Traced by: {listed(count('tracers'))}",
        f"Rewritten: {len(rewritten)}, of which {sum(bool(r['layers']) for r in programs)} have"
        f" a lowered layer and {sum(bool(r['fusions']) for r in programs)} a fusion",
        f"By format: {listed(count('layers'))}",
        f"By fusion: {listed(count('fusions'))}",
        "By pattern and mutation, rewritten of all:",
        *(f"  {name:18} {origins[name]:6} of {n}" for name, n in sorted(count("origins").items())),
        f"Failures: {sum(map(len, failures.values()))}, {len(failures)} distinct",
    ]
    for name, group in sorted(failures.items()):
        lines.append(f"  {name} (x{len(group)}, first at seed {group[0]['seed']})")
    return "\n".join(lines)
