"""The code that the pass looks for. Each pattern takes its input's name and returns its result's."""

import contextlib

from tests.search import attention_layers, delta_net, experts, linears, moe, weights

NORMS = (
    "{w} * (f * torch.rsqrt(f.pow(2).mean(-1, keepdim=True) + 1e-06)).to({x}.dtype)",
    "({w} * (f * torch.rsqrt(f.pow(2).mean(-1, keepdim=True) + 0.3))).to({x}.dtype)",
    "(f * torch.rsqrt((f * f).mean(-1, True) + 0.3) * (1.0 + {w}.float())).type_as({x})",
    "(0.3 + {x}.square().mean(dim=1, keepdim=True)).rsqrt() * {x} * {w}",
    "F.rms_norm({x}, [{k}], {w}, 0.3)",
)
ACTIVATIONS = ("F.silu({})", "F.gelu({})", "F.gelu({}, approximate='tanh')", "F.relu({}).square()")
REPEATS = (
    "{0}.repeat_interleave(2, 1)",
    "{0}[:, :, None].expand(-1, -1, 2, -1, -1).reshape({0}.shape[0], 4, -1, {width})",
)
ATTENTIONS = (
    "F.scaled_dot_product_attention({q}, {k}, {v})",
    "F.scaled_dot_product_attention({q}, {k}, {v}, {mask})",
    "F.scaled_dot_product_attention({q}, {k}, {v}, attn_mask={mask}, scale=0.7)",
    "torch.matmul(torch.matmul({q}, {k}.transpose(2, 3)).softmax(-1), {v})",
    "({q} @ {k}.transpose(-1, -2) * 0.3).masked_fill(~{mask}, -30.0).softmax(-1) @ {v}",
)


@contextlib.contextmanager
def _written_by(d, function):
    outer, d.origin = d.origin, function.__name__
    yield
    d.origin = outer


def _linears(d, sources=linears.SOURCES):
    """A maker of linears from one source and in one format, as a model has."""
    source, format = d.weighted(sources), weights.pick_format(d)

    def make(x):
        with _written_by(d, source):
            return source(d, x, format)

    return make


def _cheap_linears(d):
    """Where the linears' neighbours are the point, mostly ones that trace as a single op."""
    return _linears(d, {**linears.SOURCES, linears.quant_linear: 160, linears.fp8_activations: 20})


def _maybe_normed(d, x, probability):
    if not d.maybe(probability):
        return x
    spelling, w = d.pick(*NORMS), d.buffer("norm", d.random(d.width))
    widen = f"f = {x}.float();" if "(f " in spelling else ""
    return d.let(widen + spelling.format(x=x, w=w, k=d.width))


def linear(d, x):
    return _linears(d)(x)


def normed_linear(d, x):
    return _cheap_linears(d)(_maybe_normed(d, x, 1))


def residual(d, x):
    y = _cheap_linears(d)(x)
    y = d.let(d.pick(*ACTIVATIONS).format(y)) if d.maybe(0.5) else y
    return d.let(d.pick(f"{x} + {y}", f"{y} + {x}"))


def shared_input(d, x):
    make, x = _cheap_linears(d), _maybe_normed(d, x, 0.15)
    d.program.outputs.append(make(x))
    return make(x)


def gated_mlp(d, x):
    make, normed = _cheap_linears(d), _maybe_normed(d, x, 0.2)
    gate = d.let(d.pick(*ACTIVATIONS).format(make(normed)))
    hidden = d.let(f"{gate} * {make(normed)}")
    return d.let(f"{x} + {make(hidden)}") if d.maybe(0.3) else hidden


def plain_linears(d, x):
    """Ordinary ones, also as routers write them, and beside a quantized one that shares the norm."""

    def make(x):
        w = d.buffer("plain", f"{d.random(d.width, d.width)} / 8")
        if d.maybe(0.25):
            return d.let(f"F.linear({x}.float(), {w}.float()).to({x}.dtype)")
        bias = d.buffer("bias", d.random(d.width)) if d.maybe(0.4) else None
        return d.let(f"F.linear({x}, {w}, {bias})")

    normed = _maybe_normed(d, x, 0.5)
    if d.maybe(0.5):
        d.program.outputs.append(d.pick(make, _cheap_linears(d), str)(normed))
    y = make(normed)
    if d.maybe(0.3):
        y = d.let(f"{d.pick(*ACTIVATIONS).format(y)} * {make(normed)}")
    return d.let(f"{x} + {y}") if d.maybe(0.3) else y


def gathered_experts(d, x):
    return experts.gathered(d, x, *experts.routing(d))


def sorted_experts(d, x):
    return experts.sorted_by_expert(d, x, *experts.routing(d))


def quant_experts(d, x):
    return experts.quant_experts(d, x, *experts.routing(d))


def attention(d, x):
    """One position for each of a batch of sequences: 4 query heads on 2 cached heads."""
    width, length = d.width // 4, d.pick(5, 5, 5, "n")
    q = d.let(f"{x}.reshape(-1, 4, 1, {width})")
    k, v = (d.argument("cache", d.random(d.tokens, 2, length, width)) for _ in range(2))
    if d.maybe(0.2):
        d.emit(f"{k}[:, :, :1] = {q}[:, :2]")
    spelling, repeat = d.pick(*ATTENTIONS), d.pick(*REPEATS)
    if spelling.startswith("F.") and d.maybe(0.2):
        spelling = spelling.removesuffix(")") + ", enable_gqa=True)"
    else:
        k, v = (d.let(repeat.format(cache, width=width)) for cache in (k, v))
    visible = f"torch.rand({d.tokens}, 1, 1, {length}) < 0.6"
    mask = "{mask}" in spelling and d.argument("mask", visible)
    return d.let(f"({spelling.format(q=q, k=k, v=v, mask=mask)}).reshape(-1, {d.width})")


def attention_layer(d, x):
    return attention_layers.layer(d, x)


def counters(d, x):
    for _ in range(d.pick(2, 2, 3)):
        count = d.buffer("count", "torch.tensor(2)")
        x = d.let(f"{x} * {count}")
        d.emit(f"{count}.add_(1)")
    return x


PATTERNS = {  # with their shares
    linear: 34,
    normed_linear: 9,
    residual: 10,
    shared_input: 16,
    gated_mlp: 7,
    plain_linears: 9,
    gathered_experts: 5,
    sorted_experts: 2,
    quant_experts: 1,
    moe.router: 7,
    moe.moe_block: 6,
    attention: 11,
    attention_layer: 6,
    counters: 5,
    delta_net.delta_layer: 7,
}
NARROW = {gathered_experts, sorted_experts}  # wider, their shadows would take gigabytes


def add_pattern(d, pattern, x):
    d.program.patterns.append(pattern.__name__)
    with _written_by(d, pattern):
        return pattern(d, x)
