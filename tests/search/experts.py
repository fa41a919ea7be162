"""Blocks of experts. Each function takes the names of the input, the ids and their weights."""

from tests.search import weights

COUNT, TOP_K = 4, 2
FALLBACK = "torch.ops.transformers.grouped_mm_fallback"  # torch traces its own only in bfloat16
GATES = (
    "F.silu({gate}) * {up}",
    "F.silu({gate}) * {up}",
    "{up} * F.gelu({gate})",
    "F.gelu({gate}, approximate='tanh') * {up}",
    "{up} * {gate} * torch.sigmoid({gate})",
    "g = {gate}.clamp(max=7.0); g * torch.sigmoid(g * 1.702) * ({up}.clamp(-7.0, 7.0) + 1)",
)
SUMS = (
    "({y} * {weights}[..., None]).sum(1)",
    "({y}.float() * {weights}[..., None]).sum(1)",
    "torch.einsum('tjn,tj->tn', {y}, {weights}.to({y}.dtype))",
    "torch.bmm({weights}[:, None].to({y}.dtype), {y})[:, 0]",
)


def routing(d):
    ids = d.argument("ids", f"torch.randint({COUNT}, ({d.tokens}, {TOP_K}))")
    dtype = d.pick("torch.float32", d.dtype)
    return ids, d.argument("weights", f"torch.rand({d.tokens}, {TOP_K}).to({dtype})")


def _weight(d, format, n, ids=None):
    w, factor = weights.dequantized(d, format, (COUNT, n, d.width), ids)
    return d.let(
        f"({w} * {factor}[..., None, None]).to({d.dtype})" if factor else f"{w}.to({d.dtype})"
    )


def _block(d, x, project):
    """`project(x, n)` is a matmul with n outputs."""
    k, layout = d.width, d.pick("apart", "halves", "halves", "interleaved", "no gate")
    if layout == "no gate":
        return project(d.let(f"F.relu({project(x, k)}) ** 2"), k)
    if layout == "apart":
        gate, up = project(x, k), project(x, k)
    else:
        both = project(x, 2 * k)
        cuts = (f":{k}", f"{k}:") if layout == "halves" else ("::2", "1::2")
        gate, up = (d.let(f"{both}[..., {cut}]") for cut in cuts)
    return project(d.let(d.pick(*GATES).format(gate=gate, up=up)), k)


def _biased(d, y, n, ids):
    return d.let(f"{y} + {d.buffer('bias', d.random(COUNT, n))}[{ids}]") if d.maybe(0.15) else y


def _format(d):
    return "fp8_tensor" if d.maybe(0.5) else weights.pick_format(d)


def gathered(d, x, ids, factors):
    format, early = _format(d), d.maybe(0.5)

    def project(rows, n):
        w = _weight(d, format, n, ids) if early else d.let(f"{_weight(d, format, n)}[{ids}]")
        y = d.let(f"torch.einsum('{'tk' if rows == x else 'tjk'},tjnk->tjn', {rows}, {w})")
        return _biased(d, y, n, ids)

    total = d.pick(*SUMS).format(y=_block(d, x, project), weights=factors)
    return d.let(f"{total}.to({d.dtype})")


def sorted_by_expert(d, x, ids, factors):
    """In the manner of transformers' `grouped_mm` implementation."""
    format, ranked = _format(d), d.let(f"torch.sort({ids}.reshape(-1))")
    experts, order = d.let(f"{ranked}[0]"), d.let(f"{ranked}[1]")
    counts = d.let(f"torch.histc({experts}.float(), bins={COUNT}, min=0, max={COUNT - 1})")
    ends = d.let(f"torch.cumsum({counts}, 0, dtype=torch.int32)")
    grouped_mm = "torch._grouped_mm" if d.dtype == "torch.bfloat16" else FALLBACK

    def project(rows, n):
        w = _weight(d, format, n)
        y = d.let(f"{grouped_mm}({rows}, {w}.transpose(-2, -1), offs={ends})")
        return _biased(d, y, n, experts)

    y = _block(d, d.let(f"{x}[{order} // {TOP_K}]"), project)
    return d.let(f"""
        weighted = {y} * {factors}.reshape(-1)[{order}].unsqueeze(-1)
        back = torch.empty_like({order})
        back[{order}] = torch.arange({order}.size(0))
        weighted[back].view(-1, {TOP_K}, {d.width}).sum(dim=1).to({d.dtype})
    """)


def quant_experts(d, x, ids, factors):
    weight = weights.quant_weight(weights.pick_format(d), (COUNT, d.width, d.width))
    block = d.attribute("experts", f"fp4pass.QuantExperts({weight}, {weight}, {weight})")
    return d.let(f"{block}({x}, {ids}, {factors})")
