"""Flags by which one program of a launch waits for others, as in cuda/schedule.cuh.

A program waits only for those of lower index, which the GPU starts earlier, so none can deadlock.
The flags are int64, in memory that nobody cleared. Every launch lowers each flag that it raises, so
only a coincidence of 64 bits could raise one early. Nothing is added atomically.
"""

import triton
import triton.language as tl

_RAISED = tl.constexpr(0x1E3779B97F4A7C15)


@triton.jit
def raise_flag(flag: tl.tensor) -> None:
    """Publish all that this program has loaded and stored so far."""
    tl.debug_barrier()
    tl.atomic_xchg(flag, _RAISED, sem="release")


@triton.jit
def await_flags(flags: tl.tensor, awaited: tl.tensor) -> None:
    """Wait for those of a vector of flags that are `awaited`, and lower them."""
    missing = tl.sum(awaited.to(tl.int32))
    while missing > 0:
        seen = tl.atomic_add(flags, 0, awaited, sem="acquire")
        missing = tl.sum((awaited & (seen != _RAISED)).to(tl.int32))
    tl.debug_barrier()
    tl.store(flags, 0, awaited)
