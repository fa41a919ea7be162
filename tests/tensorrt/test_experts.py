"""What the gathered form of an MoE block reads and stores, and that it suits any routing."""

import pytest
import torch
from torch.export import Dim

from fp4pass.lowering.formats import FORMATS
from fp4pass.lowering.targets import arch_named
from fp4pass.tensorrt import compat, support
from tests.support.helpers import random_experts, random_routing, relative_error
from tests.support.tensorrt_helpers import define, evaluation, needs_tensorrt

pytestmark = needs_tensorrt

EXPERTS, TOP_K = 16, 2


def defined(block, width, target="sm120", **options):
    args = torch.randn(4, width), *random_routing(4, EXPERTS, TOP_K)
    return define(block, args, target, [{0: Dim("tokens", min=1, max=128)}] * 3, **options)


def packed_bytes(block):
    return sum(buffer.nbytes for buffer in block.buffers())


def experts_read(definition, block, x, ids, weights):
    """In units of one expert's packed weights and scales."""
    run = evaluation(definition, x, ids, weights)
    assert relative_error(run.outputs[0], block(x, ids, weights)) < 1e-6
    return run.weight_bytes / packed_bytes(block) * EXPERTS


@pytest.mark.parametrize("target", ["sm120", "sm89"])
@pytest.mark.parametrize("format", FORMATS)
def test_one_token_reads_only_its_experts(format, target):
    block = random_experts(format, EXPERTS, 128, 128)
    args = torch.randn(1, 128), *random_routing(1, EXPERTS, TOP_K)
    definition = defined(block, 128, target)
    assert 0.95 * TOP_K < experts_read(definition, block, *args) < 1.2 * TOP_K
    assert f"reads {TOP_K} of a block's {EXPERTS} experts" in str(definition.program.report)


def test_the_checkpoint_s_quantized_inputs_read_every_expert():
    block = random_experts("fp8_channel", EXPERTS, 128, 128, input_scheme="fp8_token")
    block.preferences = "activations=checkpoint"
    definition, args = defined(block, 128), (torch.randn(1, 128), *random_routing(1, EXPERTS, 2))
    assert experts_read(definition, block, *args) > 0.95 * EXPERTS
    assert f"reads all {EXPERTS} experts" in str(definition.program.report)


def test_any_routing_fits_the_tiles():
    block = random_experts("nvfp4", EXPERTS, 64, 32, bias=True)
    definition = defined(block, 64)
    for tokens in (1, 4, 5, 12, 13, 64, 128):
        pairs = torch.arange(tokens * TOP_K)
        routings = (
            torch.zeros_like(pairs),
            pairs % EXPERTS,
            pairs.clamp(max=EXPERTS - 1),  # the most tiles: all experts but one have a single pair
            torch.randint(-2, EXPERTS + 2, pairs.shape),
        )
        for ids in routings:
            args = torch.randn(tokens, 64), ids.view(tokens, TOP_K), torch.rand(tokens, TOP_K)
            assert experts_read(definition, block, *args) < 1.2 * support.most_tiles(EXPERTS)


@pytest.mark.parametrize("target", ["sm120", "sm89"])
def test_an_engine_grows_by_the_packed_size_of_its_experts(target):
    """TensorRT's own share, for the block's kernels, does not depend on the weights' size."""

    def sizes(width):
        block = random_experts("nvfp4", EXPERTS, 512, width)
        plan = defined(block, 512, target).build(arch_named(target), compat.RTX, print)
        return torch.tensor([plan.nbytes, packed_bytes(block)])

    engine, packed = sizes(1024) - sizes(256)
    assert 0.9 * packed < engine < 1.1 * packed
