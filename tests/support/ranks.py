"""Processes joined by gloo on loopback, which run the functions of a test module on request."""

import contextlib
import datetime
import multiprocessing
import os
import traceback
from multiprocessing import connection

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

TIMEOUT = 300  # seconds; a cold compile on a busy machine takes minutes
GRACE = 30  # for the rest to end, once one has failed
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}


class Ranks:
    def __init__(self, size, folder):
        # Importing torch and transformers takes longer than most cases, so it is done once.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["fp4pass.loading.model", "torch._inductor.compile_fx"])
        self.size, self.pipes, self.processes = size, [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = rank, size, f"file://{folder}/store", theirs
            self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def outcomes(self, function, *args):
        """What `function(mesh, *args)` returns or raises on each rank; EOFError if it dies."""
        for pipe in self.pipes:
            pipe.send((function, args))
        outcomes = {}
        while waiting := [pipe for pipe in self.pipes if pipe not in outcomes]:
            errors = [outcome for outcome in outcomes.values() if isinstance(outcome, Exception)]
            if not (ready := connection.wait(waiting, GRACE if errors else TIMEOUT)):
                self.close()
                raise TimeoutError(f"{len(waiting)} ranks hang; the others raised {errors}")
            for pipe in ready:
                try:
                    outcomes[pipe] = pipe.recv()
                except EOFError as error:
                    outcomes[pipe] = error
        return [outcomes[pipe] for pipe in self.pipes]

    def run(self, function, *args):
        outcomes = self.outcomes(function, *args)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()


def started(size, folder):
    return contextlib.closing(Ranks(size, folder))


def _serve(rank, size, store, pipe):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=2 * TIMEOUT)  # so that it cannot pass for noticing a death
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=size, timeout=timeout)
    mesh = init_device_mesh("cpu", (size,))
    while True:
        function, args = pipe.recv()
        try:
            outcome = function(mesh, *args)
        except Exception as error:
            traceback.print_exc()
            outcome = error
        torch.compiler.reset()
        pipe.send(outcome)
