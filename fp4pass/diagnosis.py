"""Runs every kernel that is legal on a device against the reference."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4pass import ops, samples
from fp4pass.calls import Call, ExpertsCall, FusedCall, LinearCall
from fp4pass.kernels.operands import Experts, Fused, Norm
from fp4pass.lowering import fusion, providers
from fp4pass.lowering import plan as plans
from fp4pass.lowering.backends import BACKENDS
from fp4pass.lowering.formats import FORMATS, INPUT_SCHEMES
from fp4pass.lowering.problem import Offer
from fp4pass.lowering.targets import CPU, Target, arch_of
from fp4pass.modules import QuantLinear

_USUAL_SCHEMES = {"fp8_channel": "fp8_token", "fp8_block": "fp8_group"}  # else the format's name
_INPUT_SCALES = {"nvfp4": 0.004, "fp8_tensor": 0.03}
# Between each backend's own thresholds. The error of a single token varies too much to judge by,
# so calls of one size are judged together.
_TOKENS = (*[1] * 16, *[5] * 4, 160)
# Rounding to bf16 costs about 0.003. Experts round their hidden activations before quantizing them,
# which moves a few codes by a whole step.
_LINEAR_BOUND, _EXPERTS_BOUNDS = 0.008, {"16bit": 0.01, "fp8": 0.025, "fp4": 0.08}


@dataclass(frozen=True)
class Check:
    backend: str
    op: str
    format: str
    offer: Offer
    run: Callable[[], float]  # the largest relative error

    @property
    def bound(self) -> float:
        precision = INPUT_SCHEMES[self.offer.scheme]
        return _EXPERTS_BOUNDS[precision] if self.op == "experts" else _LINEAR_BOUND


def checks(device: torch.device) -> Iterator[Check]:
    target = Target.of(arch_of(device))
    dtype = torch.bfloat16 if target.arch.has("bf16") else torch.float16
    fused = []
    for format in FORMATS:
        scheme = _USUAL_SCHEMES.get(format, format)
        for calls in _calls(format, scheme, dtype, device):
            problem = calls[0].problem(scheme)
            for name, backend in BACKENDS.items():
                offers = backend.offers(problem, target)
                if isinstance(offers, str) or providers.load_fault(name):
                    continue
                if name == "reference" and target.arch != CPU:
                    continue
                for offer in offers:
                    if not offer.emulated:
                        run = functools.partial(_error, calls, name, offer)
                        yield Check(name, problem.op, format, offer, run)
                if name in fusion.KERNELS and isinstance(calls[0], LinearCall):
                    offer = Offer("16bit", fusion.evidence(name, target.arch))
                    run = functools.partial(_fused_error, calls[0], name)
                    fused.append(Check(name, "fused", format, offer, run))
    yield from fused
    if fusion.takes_attention(dtype, 4, 128, target):
        offer = Offer("16bit", fusion.attention_evidence(target.arch))
        yield Check("triton", "attend", "", offer, functools.partial(_attention_error, device))


def _calls(format: str, scheme: str, dtype: torch.dtype, device: torch.device) -> list[list[Call]]:
    declared = {"device": device, "input_scheme": scheme, "input_scale": _INPUT_SCALES.get(scheme)}
    weight = samples.random_weight(format, 384, 512, **declared)  # type: ignore[arg-type]
    linear = QuantLinear(weight, torch.randn(384, device=device)).to(dtype).projection()
    stacks = samples.random_experts(format, 4, 512, 256, **declared).projections()  # type: ignore[arg-type]
    block = Experts(None, None, stacks[0], "silu").of(stacks)
    inputs = [torch.randn(tokens, 512, dtype=dtype, device=device) for tokens in _TOKENS]
    return [
        [LinearCall(x, linear) for x in inputs],
        [ExpertsCall(x, *samples.random_routing(len(x), 4, 2, device), block) for x in inputs],
    ]


def _error(calls: list[Call], backend: str, offer: Offer) -> float:
    arch, plan = arch_of(calls[0].x.device), plans.of_one(backend, offer)
    errors = []
    for _, group in itertools.groupby(calls, lambda call: len(call.x)):
        exact, actual = [], []
        for call in group:
            exact.append(call._replace(x=call.x.float()).run(f"1:reference/{offer.scheme}", arch))
            actual.append(call.run(plan, arch))
        errors.append(_distance(torch.cat(actual), torch.cat(exact)))
    return float(torch.stack(errors).max())


def _distance(actual: Tensor, exact: Tensor) -> Tensor:
    distance: Tensor = (actual.float() - exact).norm() / exact.norm()
    return distance


def _fused_error(linear: LinearCall, backend: str) -> float:
    """Linears that share a norm, then a gated pair with a residual."""
    (x, weight), arch = linear, arch_of(linear.x.device)
    other = weight._replace(bias=None)
    shared = Fused([weight, other], Norm(torch.randn_like(x[0]), 1e-6))
    gated = Fused([weight, other], None, "silu", x.new_ones(weight.n))
    errors = []
    for layer in (shared, gated):
        exact = torch.cat(FusedCall(x.float(), layer).run("reference", arch), -1)
        actual = torch.cat(FusedCall(x, layer).run(backend, arch), -1)
        errors.append(_distance(actual, exact))
    return float(torch.stack(errors).max())


def _attention_error(device: torch.device) -> float:
    query = torch.randn(2, 8, 1, 128, device=device).bfloat16()
    keys, values = torch.randn(2, 2, 2, 3000, 128, device=device).bfloat16()
    mask = torch.rand(2, 1, 1, 3000, device=device) < 0.5
    wide = query.float(), keys.float(), values.float()
    exact = F.scaled_dot_product_attention(*wide, mask, scale=0.1, enable_gqa=True)
    actual = ops.ATTENTION(query, keys, values, mask, 0.1, arch_of(device).name)
    return float(_distance(actual, exact))
