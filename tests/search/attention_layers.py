"""A decode step of `cached_attention`, with norms and a RoPE before it and a gate after it."""

HEAD_NORMS = (
    "f = {x}.float(); {w} * (f * torch.rsqrt(f.pow(2).mean(-1, keepdim=True) + 0.3)).to({x}.dtype)",
    "f = {x}.float(); (f * torch.rsqrt((f * f).mean(-1, True) + 1e-06) * (1.0 + {w}.float())).type_as({x})",
    "F.rms_norm({x}, [{k}], {w}, 0.3)",
)
# Each with the number of values that share an entry of its tables.
ROPES = (
    ("{x} * {cos} + torch.cat((-{x}[..., {half}:], {x}[..., :{half}]), dim=-1) * {sin}", 1),
    ("{x} * {cos} + torch.stack((-{x}[..., 1::2], {x}[..., 0::2]), -1).flatten(-2) * {sin}", 1),
    (
        "p = {x}.chunk(2, -1); a = p[0]; b = p[1];"
        "torch.cat((a * {cos} - b * {sin}, b * {cos} + a * {sin}), 3)",
        2,
    ),
    (
        "c = {cos}.repeat_interleave(2, -1); s = {sin}.repeat_interleave(2, dim=-1);"
        "c * {x} - torch.stack(({x}[..., 1::2], -{x}[..., ::2]), dim=-1).flatten(3) * s",
        2,
    ),
)


def layer(d, x):
    """4 query heads on 2 cached heads."""
    size = d.width // 4
    query, gate = d.let(f"{x}.reshape(-1, 1, 4, {size})"), None
    if d.maybe(0.5):
        both = d.argument("both", d.random(d.tokens, 1, 4, 2 * size))
        query = d.let(f"{both}[..., :{size}]") if d.maybe(0.5) else query
        gate = d.let(f"{both}[..., {size}:].reshape(-1, {d.width})")
    key, value = (d.argument("new", d.random(d.tokens, 1, 2, size)) for _ in range(2))
    heads = [_normed(d, each, size) if d.maybe(0.6) else each for each in (query, key)]
    if d.maybe(0.8):
        heads = _turned(d, heads, size)
    window = d.pick(0, 0, 3)
    cache = [d.argument("cache", d.random(d.tokens, 2, window or 6, size)) for _ in range(2)]
    rows, starts = f"torch.arange({d.tokens})", f"torch.randint(6, ({d.tokens},))"
    batch = [d.argument("batch", each) for each in (rows, starts, f"({rows} != 2).long()")]
    sinks = d.buffer("sinks", d.random(4)) if d.maybe(0.3) else "None"
    operands = ", ".join((*heads, value, *cache, *batch, sinks))
    out = d.let(f"torch.ops.fp4pass.cached_attention({operands}, 0.3, 0.0, {window}, '')")
    out = d.let(f"{out}.reshape(-1, {d.width})")
    return d.let(f"{out} * torch.sigmoid({gate})") if gate else out


def _normed(d, x, size):
    return d.let(d.pick(*HEAD_NORMS).format(x=x, w=d.buffer("norm", d.random(size)), k=size))


def _turned(d, heads, size):
    (spelling, sharing), width = d.pick(*ROPES), d.pick(size, size, size // 2)
    shape = d.pick(d.tokens, d.tokens, 1), 1, width // sharing
    cos, sin = (d.let(f"{d.argument('table', d.random(*shape))}.unsqueeze(1)") for _ in range(2))
    found = []
    for x in heads:
        x = d.let(f"{x}.transpose(1, 2)")
        part = x if width == size else d.let(f"{x}[..., :{width}]")
        y = d.let(spelling.format(x=part, cos=cos, sin=sin, half=width // 2))
        y = y if width == size else d.let(f"torch.cat([{y}, {x}[..., {width}:]], dim=-1)")
        found.append(d.let(f"{y}.transpose(1, 2)"))
    return found
