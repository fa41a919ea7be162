"""A gated delta net between its projections: one key head, and two value heads."""

CONV, RULE = (f"torch.ops.fp4pass.{name}.default" for name in ("causal_conv", "delta_rule"))
HEADS = (
    "p = {m}.split([{w}, {w}, 2 * {w}], -1); p[{i}].reshape(-1, {t}, {heads}, {w})",
    "{m}.view(-1, {t}, 4, {w})[:, :, {i}:{i} + {heads}]",
    "{m}.transpose(1, 2)[:, {i} * {w}:({i} + {heads}) * {w}].transpose(1, 2).unflatten(2, (-1, {w}))",
)
DECAYS = (
    "-{a_log}.float().exp() * F.softplus({a}.float() + {dt_bias})",
    "F.softplus({dt_bias} + {a}) * torch.exp({a_log}).neg()",
)
NORMS = (
    "f = {o}.reshape(-1, {w}).float(); f = f * torch.rsqrt(f.pow(2).mean(-1, keepdim=True) + 1e-06);"
    "({weight} * f.to({dtype}) * F.silu({z}.reshape(-1, {w}).float())).to({dtype})",
    "F.silu({z}) * F.rms_norm({o}, [{w}], {weight}, 0.3)",
)


def delta_layer(d, x):
    """Each row of `x` is a sequence of one token or two."""
    if d.maybe(0.7):
        d.program.options["allowed_backends"] = ["reference"]
    t = d.pick(1, 1, 2)
    w = d.width // t // 4
    ragged = "None, None"
    if d.maybe(0.5):
        rows = d.argument("rows", f"torch.randperm(20)[:{d.tokens}]")
        ragged = f"{rows}, {d.argument('counts', f'(torch.arange({d.tokens}) + 2) % 3')}"
    taps, window = d.buffer("taps", d.random(4 * w, 3)), d.buffer("window", d.random(20, 4 * w, 3))
    bias = d.buffer("bias", d.random(4 * w)) if d.maybe(0.3) else None
    mixed = d.let(
        f"{CONV}({x}.reshape(-1, {t}, {4 * w}), {taps}, {bias}, {window}, {ragged}, 'silu', '')"
    )
    spelling = d.pick(*HEADS)
    q, k, v = (
        d.let(spelling.format(m=mixed, t=t, w=w, i=i, heads=heads))
        for i, heads in enumerate((1, 1, 2))
    )
    if d.maybe(0.5):
        q, k = (d.let(f"{head}.repeat_interleave(2, dim=2)") for head in (q, k))
    a, b = (d.argument("gate", d.random(d.tokens, t, 2)) for _ in range(2))
    a_log, dt_bias = (d.buffer("decay", d.random(2)) for _ in range(2))
    g = d.let(d.pick(*DECAYS).format(a=a, a_log=a_log, dt_bias=dt_bias))
    state = held = d.buffer("state", f"torch.randn(20, 2, {w}, {w})")
    if d.maybe(0.4):
        state = d.let(f"{held}.to(torch.float32, copy=True)")
    out = d.let(f"{RULE}({q}, {k}, {v}, {g}, {b}.sigmoid(), {state}, {ragged}, True, '')")
    if state != held:
        d.emit(f"{held}.copy_({state})")
    z, weight = d.argument("z", d.random(d.tokens, t, 2, w)), d.buffer("norm", d.random(w))
    normed = d.let(d.pick(*NORMS).format(o=out, z=z, weight=weight, w=w, dtype=d.dtype))
    return d.let(f"{normed}.reshape(-1, {d.width // 2}).repeat(1, 2)")
