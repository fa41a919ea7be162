"""Device meshes: finding or making one, and sharing an error among its ranks."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from fp4pass.kernels.errors import Error


def tensor_parallel(mesh: object) -> DeviceMesh:
    """The one dimension of a user's mesh that a model is split over."""
    if not isinstance(mesh, DeviceMesh):
        raise Error(f"device_mesh must be a DeviceMesh, not {type(mesh).__name__}")
    if mesh.get_coordinate() is None:
        raise Error(f"rank {dist.get_rank()} is not in device_mesh")
    if mesh.ndim == 1:
        return mesh
    if "tp" not in (mesh.mesh_dim_names or ()):
        raise Error(f"device_mesh has {mesh.ndim} dimensions, and none of them is named 'tp'")
    return mesh["tp"]


@contextlib.contextmanager
def together(mesh: DeviceMesh | None) -> Iterator[None]:
    """If the block fails on one rank it fails on all, so that none is left waiting for it."""
    if mesh is None:
        yield
        return
    try:
        yield
    except Exception as error:
        with contextlib.suppress(Error):  # that a peer has gone too must not hide the cause
            _exchange(mesh, str(error) if isinstance(error, Error) else repr(error))
        raise
    for rank, fault in enumerate(_exchange(mesh, None)):
        if fault is not None:
            raise Error(f"rank {rank} failed: {fault}")


def _exchange(mesh: DeviceMesh, fault: str | None) -> list[str | None]:
    faults: list[Any] = [None] * mesh.size()
    try:
        dist.all_gather_object(faults, fault, group=mesh.get_group())
    except RuntimeError as error:
        raise Error(f"another rank has stopped, or does not answer: {error}") from error
    return faults


@contextlib.contextmanager
def launched() -> Iterator[DeviceMesh | None]:
    """The mesh of all the processes that `torchrun` started, or None for a process on its own."""
    size = os.environ.get("WORLD_SIZE", "1")
    if "LOCAL_RANK" not in os.environ or size == "1":
        yield None
        return
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        index, count = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
        if index >= count:
            raise Error(f"local rank {index} needs a GPU of its own, but torch sees {count}")
        torch.cuda.set_device(index)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    yield init_device_mesh("cuda" if on_gpu else "cpu", (int(size),))
    # NCCL would wait for the others after an error, and for CUDA graphs that hold its kernels.
    torch.compiler.reset()
    dist.destroy_process_group()
