"""A tight check of experts whose activations are rounded to FP4.

A kernel's hidden activations differ from the reference's in their last bits. Near a rounding tie
that moves an FP4 code by a whole step, so the two outputs cannot be compared closely. Instead, the
kernel's own rounded hidden activations are read out, by running it with an identity in place of
`down`, and each half of the block is checked on its own:

1. Each hidden activation is the FP4 rounding of a value within 16-bit error of the reference's.
2. The output is `down` of exactly those activations, as closely as for 16-bit experts.
"""

import itertools

import torch

from fp4pass.kernels import codec, reference
from fp4pass.kernels.operands import Experts


def _selection(down, start):
    """A projection like `down` that copies its inputs from `start` on to its outputs."""
    device = down.data.device
    rows, columns = (torch.arange(size, device=device) for size in (down.n, down.k))
    data = codec.encode_e2m1((rows[:, None] + start == columns).float())
    one = 127.0 if down.format.is_mx else 1.0
    return down._replace(
        data=data.expand_as(down.data).contiguous(),
        scale=torch.full(down.scale.shape, one, device=device).to(down.scale.dtype),
        global_scale=None if down.global_scale is None else torch.ones_like(down.global_scale),
        bias=None if down.bias is None else torch.zeros_like(down.bias),
    )


def _read_hidden(run, call):
    """[T, top_k, width]: the rounded activations that the kernel gives to `down`."""
    down, slots = call.block.down, []
    probes = [call.block._replace(down=_selection(down, at)) for at in range(0, down.k, down.n)]
    for slot in range(call.ids.shape[1]):
        weights = torch.zeros_like(call.weights)
        weights[:, slot] = 1
        parts = [run(call._replace(weights=weights, block=probe)) for probe in probes]
        slots.append(torch.cat(parts, 1)[:, : down.k])
    return torch.stack(slots, 1).float()


def _projection_range(x, weight, scheme, rounding):
    """The least and the greatest that a 16-bit kernel may give for one of gate and up.

    It rounds the product, and then its sum with the bias. It may also round both factors of each
    term. Those errors are independent, and 4 times the terms' norm is over 6 standard deviations.
    """
    x, matrix = codec.round_input(x, scheme, weight.input_scale), codec.dequantize(weight)
    product, terms = x @ matrix.T, (x.square() @ matrix.square().T).sqrt()
    exact = product if weight.bias is None else product + weight.bias
    error = rounding * (product.abs() + exact.abs() + 4 * terms)
    return exact - error, exact + error


def _widened(low, high, dtype):
    """By one rounding to `dtype`."""
    info = torch.finfo(dtype)
    error = info.eps / 2 * torch.maximum(low.abs(), high.abs()) + info.tiny
    return low - error, high + error


def _hidden_range(x, block, expert, scheme):
    """The same for the activation of gate and up, before it is rounded to FP4."""
    rounding = torch.finfo(x.dtype).eps / 2
    ups, *gates = (
        _projection_range(x.float(), weight.expert(expert), scheme, rounding)
        for weight in block.first
    )
    corners = itertools.product(gates[0] if gates else [None], ups)
    values = torch.stack([reference.activate(block.activation, *corner) for corner in corners])
    return _widened(*values.aminmax(dim=0), x.dtype)


def _rounded_range(low, high, scheme, input_scale):
    """The least and the greatest FP4 rounding of values in a range. Away from ties they are equal.

    A block's scale has ties too, so this tries the whole range of its largest magnitude.
    """
    width = 16 if scheme == "nvfp4" else 32
    least, most = (
        magnitude.unflatten(1, (-1, width)).amax(-1).repeat_interleave(width, 1)
        for magnitude in (torch.maximum(low, -high).clamp(min=0), torch.maximum(-low, high))
    )
    found = []
    for values, step in itertools.product((low, high), range(9)):
        largest = least.lerp(most, step / 8)
        # With `largest` between the values, it decides every block's scale.
        mixed = torch.stack((values.clamp(-largest, largest), largest), -1).flatten(1)
        found.append(codec.round_input(mixed, scheme, input_scale)[:, ::2])
    return torch.stack(found).aminmax(dim=0)


def check_hidden(run, call, scheme):
    """Checks the first half of `run(call)`, and returns what the second half must then give."""
    hidden, block = _read_hidden(run, call), call.block
    for expert in range(block.num_experts):
        token, slot = (call.ids == expert).nonzero(as_tuple=True)
        if len(token):
            exact = _hidden_range(call.x[token], block, expert, scheme)
            rounded = _rounded_range(*exact, scheme, block.down.expert(expert).input_scale)
            (low, high), actual = _widened(*rounded, call.x.dtype), hidden[token, slot]
            wrong = ~((low <= actual) & (actual <= high))
            assert not wrong.any(), f"{int(wrong.sum())} hidden values of expert {expert} are off"
    routing = call.ids.reshape(-1, 1), call.weights.reshape(-1, 1)
    rows = reference.experts(hidden.flatten(0, 1), *routing, Experts(None, None, block.down, ""))
    return rows.unflatten(0, call.ids.shape).sum(1)
