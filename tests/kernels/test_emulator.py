"""The emulator notices the faults that it is there for."""

import pytest
import torch

from tests.support import emulator

pytestmark = emulator.needs_gcc
SOURCE = """
#include "ptx.cuh"
struct Arguments { float* data; i64 fault; };
extern "C" void reverse(const Arguments args) {
  __shared__ float values[64];
  const int i = threadIdx.x;
  values[i] = args.data[i + (args.fault == 1)];
  if (args.fault == 2) args.data[i - 1] = 0;
  if (args.fault == 3 && i == 0) values[0] = *(const double*)(args.data + 1);
  if (args.fault == 4 && i % 2) warp_index();
  if (args.fault == 5 && i < 32) __syncthreads();
  if (args.fault != 6) __syncthreads();
  args.data[i] = values[63 - i];
}
"""


def reverse(fault):
    data = torch.arange(128.0)[32:96]
    emulator.run(emulator.build("reverse", SOURCE), 1, 64, (data.data_ptr(), fault), [data])
    return data


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        *enumerate(
            ["load outside", "store outside", "misaligned", "different ways", "some warps"], 1
        )
    ],
)
def test_a_fault_is_named_and_the_next_launch_is_right(fault, message):
    with pytest.raises(emulator.Fault, match=message):
        reverse(fault)
    assert reverse(0).tolist() == list(range(95, 31, -1))


def test_a_missing_barrier_shows():
    assert reverse(6).isnan().any()
