"""The ops of linear attention as TensorRT layers, against their definitions."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import fp4pass
from fp4pass.lowering.targets import arch_named
from fp4pass.ops import causal_conv, delta_rule
from fp4pass.tensorrt import compat
from tests.support.helpers import relative_error
from tests.support.tensorrt_helpers import define, evaluation, needs_tensorrt

pytestmark = needs_tensorrt

TOKENS = Dim("tokens", min=1, max=200)


class Rule(nn.Module):
    def forward(self, state, *inputs):
        state = state.clone()
        return delta_rule.OP.canonical(*inputs, state, None, None, True, ""), state


class Convolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(8, 4)), nn.Parameter(torch.randn(8))

    def forward(self, state, x):
        state = state.clone()
        operands = x, self.weight, self.bias, state, None, None, "silu", ""
        return causal_conv.OP.canonical(*operands), state


def rule_inputs(tokens, decay=0.1):
    query, key = torch.randn(2, 2, tokens, 2, 16)
    value, g, beta = torch.randn(2, tokens, 4, 8), *torch.rand(2, 2, tokens, 4)
    return torch.randn(2, 4, 16, 8), query, key, value, -decay * g, beta


def checked(definition, model, *args):
    run = evaluation(definition, *args)
    for pair in zip(run.outputs, model(*args), strict=True):
        assert relative_error(*pair) < 1e-5
    return run


def test_one_engine_takes_a_step_without_a_gemm_and_a_prompt_in_chunks():
    definition = define(Rule(), rule_inputs(5), "sm89", (None, ({1: TOKENS},) * 5))
    assert definition.build(arch_named("sm89"), compat.RTX, print).nbytes > 0
    for tokens in (1, 2, 63, 64, 65, 200):
        for decay in (0.0, 0.1, 200.0):
            run = checked(definition, Rule(), *rule_inputs(tokens, decay))
            assert ("MATRIX_MULTIPLY" in run.ran) == (tokens > 1)


def test_a_fixed_length_and_a_key_that_repeats():
    state, query, key, value, g, beta = rule_inputs(70, decay=0.0)
    args = state, query, key[:, :1].expand_as(key).clone(), value, g, torch.ones_like(beta)
    checked(define(Rule(), args, "sm120"), Rule(), *args)


def test_turing_takes_only_the_step():
    checked(define(Rule(), rule_inputs(1), "sm75"), Rule(), *rule_inputs(1))
    with pytest.raises(fp4pass.Error, match=r"float32 GEMM.*max_tokens=1"):
        define(Rule(), rule_inputs(5), "sm75")


def test_the_convolution_continues_from_its_state():
    model, state = Convolution(), torch.randn(2, 8, 4)
    definition = define(model, (state, torch.randn(2, 5, 8)), "sm120", (None, {1: TOKENS}))
    assert definition.build(arch_named("sm120"), compat.RTX, print).nbytes > 0
    for tokens in (1, 3, 4, 9):
        with torch.no_grad():
            checked(definition, model, state, torch.randn(2, tokens, 8))
