"""Routers, and experts with the sums that follow them."""

from tests.search import experts, weights
from tests.search.experts import COUNT, TOP_K

SCORES = (
    "F.softmax({}, dim=-1, dtype=torch.float32)",
    "{}.float().softmax(1)",
    "torch.softmax({}, -1)",
    "{}.sigmoid()",
)
DIVISIONS = (
    "{w} = {w} / {total}",
    "{w} /= {total}",
    "{w} /= {total} + 1e-20",
    "{w} = torch.div({w}, {total} + 0.3)",
)


def _top_k(d, source, count):
    return d.let(f"torch.topk({source}, {count}, dim=-1{d.pick('', '', ', sorted=False')})")


def _best_groups(d, scores):
    best = d.let(f"{scores}.view(-1, 2, {COUNT // 2}).topk(2, dim=-1)[0].sum(dim=-1)")
    mask = d.let(f"torch.zeros_like({best})")
    d.emit(f"{mask}.scatter_(1, {d.let(f'{_top_k(d, best, 1)}[1]')}, 1)")
    spread = f"{mask}.unsqueeze(-1).expand(-1, 2, {COUNT // 2}).reshape(-1, {COUNT})"
    others = d.let(f"torch.logical_not({spread}.bool())")
    return d.let(f"{scores}.masked_fill({others}, {d.pick('-torch.inf', '0.0')})")


def _picks(d, logits):
    kind = d.pick("before", "before", "after", "biased", "grouped")
    if kind in ("before", "after"):
        top = _top_k(
            d, d.let(d.pick(*SCORES).format(logits)) if kind == "before" else logits, TOP_K
        )
        values, ids = d.let(f"{top}[0]"), d.let(f"{top}[1]")
        return ids, values if kind == "before" else d.let(d.pick(*SCORES[:3]).format(values))
    scores = d.let(f"{logits}.float().sigmoid()")
    choice = d.let(f"{scores} + {d.buffer('correction', f'torch.rand({COUNT})')}")
    choice = _best_groups(d, choice) if kind == "grouped" else choice
    ids = d.let(f"{_top_k(d, choice, TOP_K)}[1]")
    return ids, d.let(f"{scores}.gather(1, {ids})")


def router(d, x):
    """The logits of a token are all different, until a mutation makes them otherwise."""
    distinct = f"torch.rand({d.tokens}, {COUNT}).argsort() + torch.rand({d.tokens}, {COUNT}) / 2"
    logits = d.argument("logits", f"({distinct} - 2).to({d.pick('torch.float32', d.dtype)})")
    ids, factors = _picks(d, logits)
    if d.maybe(0.7):
        total = d.let(f"{factors}.sum(dim=-1, keepdim=True)")
        d.emit(d.pick(*DIVISIONS).format(w=factors, total=total))
    factors = d.let(f"{factors} * 2.5") if d.maybe(0.4) else factors
    factors = d.let(f"{factors}.to({d.dtype})") if d.maybe(0.5) else factors
    if d.maybe(0.5):
        d.program.outputs += [ids, factors]
    return experts.quant_experts(d, x, ids, factors)


def _shared_expert(d, x, format):
    width = d.width * d.pick(1, 1, 1, 2)
    format = format if d.maybe(0.8) else weights.pick_format(d)
    gate, up, down = (
        d.attribute("linear", f"fp4pass.QuantLinear({weights.quant_weight(format, shape)})")
        for shape in ((width, d.width), (width, d.width), (d.width, width))
    )
    return d.let(
        f"{down}({d.pick('F.silu', 'F.silu', 'F.silu', 'F.gelu')}({gate}({x})) * {up}({x}))"
    )


def moe_block(d, x):
    format, batched = weights.pick_format(d), d.maybe(0.5)
    weight = weights.quant_weight(format, (COUNT, d.width, d.width))
    block = d.attribute("experts", f"fp4pass.QuantExperts({weight}, {weight}, {weight})")
    y = d.let(f"{block}({x}, {', '.join(experts.routing(d))})")
    if batched:
        x, y = (d.let(f"{each}.view(1, -1, {d.width})") for each in (x, y))
    has_shared = d.maybe(0.8)
    if has_shared:
        shared = _shared_expert(d, x, format)
        if d.maybe(0.6):
            shared = d.let(f"torch.sigmoid({x}.mean(-1, keepdim=True) * 8) * {shared}")
        y = d.let(f"{y} + {shared}")
    y = d.let(f"{x} + {y}") if d.maybe(0.7) or not has_shared else y
    return d.let(f"{y}.flatten(0, 1)") if batched else y
