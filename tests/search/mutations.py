"""Edits that make near misses of the patterns. None knows which pattern it is editing."""

import ast
import itertools
import re

import torch

from tests.search import keywords
from tests.search.editor import FLOATS
from tests.search.program import parse

MAGNITUDES = (1.0, 1e3, 1e3, 1e5, 1e8, 1e-4, 1e-8)
ALIASES = (
    "{v}",
    "{v}[...]",
    "{v}[None][0]",
    "{v}.view({v}.shape)",
    "{v}.reshape({v}.shape)",
    "{v}.expand_as({v})",
    "{v}.detach()",
    "{v}.data",
    "{v}.contiguous()",
    "{v}.to({v}.dtype)",
    "{v}.type_as({v})",
    "{v}.float()",
    "{v}.cpu()",
    "{v}.conj()",
    "{v}.real",
    "+{v}",
    "{v}.mT.mT",
    "{v}.chunk(1)[0]",
    "{v}.sum_to_size({v}.shape)",
    "torch.as_tensor({v})",
    "torch.atleast_1d({v})",
    "torch.broadcast_tensors({v}, {v})[1]",
    "torch.einsum('...->...', {v})",
    "F.dropout({v}, 0.1, training=False)",
    "F.dropout({v}, 0.0)",
    "F.alpha_dropout({v}, 0.1)",
    "torch.feature_dropout({v}, 0.1, False)",
)
PARTS = ("{v}[0]", "{v}[..., 1:]", "{v}.unbind()[-1]", "{v}.flatten()")
WRITES = (
    "{v}.add_(1)",
    "{v}.mul_(2)",
    "{v}.zero_()",
    "{v} += 1",
    "{v}[..., :1] = 1",
    "{v}.copy_({v}.flip(-1))",
    "{v}.clamp_(max=1)",
    "{v}.index_fill_(-1, torch.tensor([0]), 1)",
    "torch.mul({v}, 2, out={v})",
    "torch.neg(input={v}, out={v})",
    "torch._foreach_mul_([{v}], 2)",
    "torch.ops.aten.add_.Scalar(self={v}, other=1)",
    "torch.relu_({v})",
    "F.relu({v}, inplace=True)",
    "F.hardtanh({v}, -0.5, 0.5, True)",
    "nn.init.constant_({v}, 1)",
    "F.batch_norm({v}.new_ones(2, {v}.numel()), {v}.view(-1), {v}.new_ones({v}.numel()), training=True, momentum=0.5)",
    "F.instance_norm({v}.new_ones(1, {v}.numel(), 2), {v}.view(-1), {v}.new_ones({v}.numel()), momentum=0.5)",
    "F.embedding(torch.tensor([0]), {v}.view(1, -1), max_norm=0.5)",
    "F.embedding_bag(torch.tensor([[0]]), {v}.view(1, -1), max_norm=0.5)",
)
SHIFTS = (  # each is the identity while i is 0
    "{v}.roll({i}, {axis})",
    "{v}.index_select({axis}, torch.arange({i}, {i} + {size}) % {size})",
    "{v}[{before}torch.arange({i}, {i} + {size}).clamp(0, {size} - 1)]",
    "{v} * ({i} + 1)",
    "{v} + {i}",
    "{v} * torch.full((), {i} + 1)",
)
WINDOWS = (
    "{v}[{before}torch.arange({i} + 2, {i} + 2 + {size} // 2)]",
    "{v}.narrow({axis}, {i} + 2, {size} // 2)",
)
MASKS = (
    "{v} * {keep}",
    "{v}.masked_fill(~{keep}, 0)",
    "torch.where({keep}, {v}, 0)",
)
GUARDS = (
    "{v}.nan_to_num()",
    "torch.nan_to_num({v}, 0.0, 9.0, -9.0)",
    "torch.where({v}.isfinite(), {v}, 0.0)",
    "{v}.masked_fill({v}.isnan(), 0.0)",
    "torch.where({v} == {v}, {v}, 1.0)",
    "{v}.clamp(-30000.0, 30000.0)",
    "{v}.clamp(torch.finfo({v}.dtype).min, torch.finfo({v}.dtype).max)",
    "torch.fmax({v}, {v}.new_full((), -torch.inf))",
)
ODD_VALUES = ("torch.nan", "torch.nan", "torch.inf", "-torch.inf", "6e4", "0.0")
DETOURS = (
    "-{v}",
    "{v}.abs()",
    "{v} + 1",
    "{v} * 2",
    "{v}.clamp(max=1)",
    "{v}.flip(0)",
    "{v}.flip(-1)",
    "{v}.clone()",
    "{v}.mT",
    "{v}.mT.contiguous().mT",
    "{v}[:1].expand_as({v})",
    "torch.stack(({v}, {v}), -1)[..., 0]",
    "{v}.view(-1).view({v}.shape)",
)


def _float_site(e):
    return e.site(lambda site: site.is_float)


def _axis(e, site):
    """The template's fields for one axis of a site, most often the first."""
    axis = e.pick(0, e.rng.randrange(site.value.dim()))
    return {"axis": axis, "before": ":, " * axis, "size": f"{site.name}.shape[{axis}]"}


def cast(e):
    site = _float_site(e)
    back = f".to({site.value.dtype})" if e.maybe(0.4) else ""
    e.replace(site, f"{{v}}.to({e.pick(*FLOATS)}){back}")


def recast(e):
    """Every mention of a dtype becomes another, in one line or from that line on."""
    body, names = e.program.body, r"torch\.b?float\d\d\b"
    first = e.pick(
        *(i for i, line in enumerate(body) if re.search(rf"{names}|\.float\(", line.code))
    )
    dtype = e.pick(*FLOATS)
    for i in range(first, e.pick(first + 1, len(body))):
        code = re.sub(names, str(dtype), body[i].code).replace(".float()", f".to({dtype})")
        body[i] = body[i] if code == body[i].code else e.line(code)


def scale_or_bias(e):
    """Large or tiny, and in a dtype of its own."""
    site = _float_site(e)
    if e.maybe(0.4):
        site = e.site(lambda site: site.name in e.program.outputs and site.is_float)
    operator = e.pick("*", "*", "/", "+", "+", "+", "-")
    is_bias = operator in "+-"
    dtype = torch.float32 if e.maybe(0.5) else e.pick(*FLOATS)
    magnitude = e.pick(*(m for m in MAGNITUDES if m >= 1 or not is_bias))
    shape = tuple(site.value.shape[-1:]) if e.maybe(0.8 if is_bias else 0.4) else ()
    operand = f"(torch.rand({shape}, dtype={dtype}) + 1) * {magnitude}"
    operand = magnitude if e.maybe(0.1) else e.buffer(operand)
    widened = f"{{v}}.to({dtype})" if e.maybe(0.8) else "{v}"
    result = f"{widened} {operator} {operand}"
    e.replace(site, f"({result}).to({site.value.dtype})" if e.maybe(0.2) else result)


def dynamic_integer(e):
    site = e.site(lambda site: site.value.dim() > 0)
    template = e.pick(*SHIFTS, *WINDOWS)
    e.replace(site, template, i=e.zero_when_traced(), **_axis(e, site))


def _edit_literal(e, edit):
    body = e.program.body
    index = e.rng.randrange(len(body))
    tree = ast.parse(body[index].code)
    literals = (node for node in ast.walk(tree) if isinstance(node, ast.Constant))
    literal = e.pick(*(node for node in literals if type(node.value) in (int, float, bool)))
    code, start, end = body[index].code, literal.col_offset, literal.end_col_offset
    body[index] = e.line(f"{code[:start]}({edit(literal.value)}){code[end:]}")


def dynamic_literal(e):
    _edit_literal(e, lambda value: f"{value} + {e.zero_when_traced()}")


def other_literal(e):
    def edit(value):
        return not value if isinstance(value, bool) else e.pick(value + 1, value - 1, value * 2, 0)

    _edit_literal(e, edit)


def size_mask(e):
    """A mask that keeps everything at the traced size. The tokens become dynamic."""
    inputs, tokens = e.program.inputs, e.sites[0].value.shape[0]
    site = e.site(e.has_tokens)
    inputs[:] = [line._replace(code=line.code.replace(f"({tokens}, ", "(n, ")) for line in inputs]
    ones = ", 1" * (site.value.dim() - 1)
    bound = site.value.shape[0] + e.pick(0, 1, 2)
    keep = f"(torch.arange({site.name}.shape[0]) < {bound}).view(-1{ones})"
    e.replace(site, e.pick(*MASKS), keep=keep)


def passed_in(e):
    """A stored tensor becomes an argument, perhaps with a dynamic length."""
    index, expression = e.pick(*e.buffers())
    if e.maybe(0.6):
        growth = f"{e.pick(1, 8)} * (n - {e.program.sizes[0]})"
        expression = re.sub(
            r"\((\d+),(?=[ )])(?! \(|\ \d+, \()", rf"(\1 + {growth},", expression, count=1
        )
    e.rename(e.program.state.pop(index).target, e.argument(expression))


def held_otherwise(e):
    """The buffers become plain attributes, or parameters."""
    holder = e.pick("{}", "{}", "nn.Parameter({}, requires_grad=False)")
    for index, expression in e.buffers():
        target = e.program.state[index].target
        e.program.state[index] = e.line(f"{target} = {holder.format(expression)}")


def tied(e):
    """A buffer becomes another of its kind, or a view of that."""
    state = e.program.state
    pairs = itertools.combinations((index for index, _ in e.buffers()), 2)
    a, b = e.pick(*((a, b) for a, b in pairs if state[a].expression == state[b].expression))
    state[b] = e.line(f"{state[b].target} = nn.Buffer({state[a].target}{e.pick('', '[...]')})")


def rescaled(e):
    """A stored tensor or an argument becomes large or tiny."""
    stored = {e.program.state[index].target for index, _ in e.buffers()}
    site = e.site(lambda s: s.is_float and (s.name in stored or s.name in e.program.parameters))
    lines = e.program.state if site.name in stored else e.program.inputs
    lines.append(e.line(f"{site.name}.mul_({e.pick(*MAGNITUDES[1:])})"))


def changed_state(e):
    """Values stay finite and scales positive, as recognition takes them to be."""
    stored = {e.program.state[index].target for index, _ in e.buffers()}
    for site in (site for site in e.sites if site.name in stored):
        changes = ["{0}.copy_({0}.float().flip(-1))"] if site.value.dim() else []
        changes += ["{0}.mul_(2)", "{0}.data.add_(1)"] if site.value.itemsize > 1 else []
        e.program.changes.append(e.line(e.pick(*changes).format(site.name)))
    if e.maybe(0.6):
        held_otherwise(e)


def alias(e):
    e.replace(e.site(), e.pick(*ALIASES[1:]))


def write(e):
    """Through an alias, which may have been taken earlier."""
    site, name = e.site(), e.program.fresh("alias")
    written = e.position(site) if e.maybe(0.8) else e.rng.randint(site.first, len(e.program.body))
    if e.maybe(0.5):
        written = site.last
    view = e.pick(*ALIASES, *PARTS) if e.maybe(0.7) else "{v}"
    e.insert(written, e.pick(*WRITES).format(v=name))
    e.insert(e.rng.randint(site.first, written), f"{name} = {view.format(v=site.name)}")


def second_reader(e):
    site, name = e.site(), e.program.fresh("seen")
    e.insert(e.position(site), f"{name} = {e.pick('{}', '{}.clone()').format(site.name)}")
    e.program.outputs.append(name)


def keyword(e):
    body = e.program.body
    for index in e.rng.sample(range(len(body)), e.pick(1, 1, 2)):
        line = body[index]
        if code := keywords.respell(e, line.expression):
            body[index] = e.line(f"{line.target} = {code}" if line.target else code)


def swapped_operands(e):
    body = e.program.body
    operations = [(i, parse(line.expression)) for i, line in enumerate(body) if line.target]
    index, node = e.pick(*(pair for pair in operations if isinstance(pair[1], ast.BinOp)))
    node.left, node.right = node.right, node.left
    body[index] = e.line(f"{body[index].target} = {ast.unparse(node)}")


def odd_input(e):
    """NaN, infinity, the top of float16's range or zeros, in one element or one row."""
    site = e.site(lambda site: site.is_float and site.name in e.program.parameters)
    where = e.pick("[0]", ".view(-1)[3]", ".view(-1)[-1]")
    e.program.inputs.append(e.line(f"{site.name}{where} = {e.pick(*ODD_VALUES)}"))


def non_finite_guard(e):
    e.replace(_float_site(e), e.pick(*GUARDS))
    odd_input(e)


def detour(e):
    e.replace(e.site(), e.pick(*DETOURS))


MUTATIONS = {  # with their shares
    cast: 6,
    recast: 3,
    scale_or_bias: 12,
    dynamic_integer: 6,
    dynamic_literal: 2,
    other_literal: 4,
    size_mask: 3,
    passed_in: 4,
    rescaled: 6,
    held_otherwise: 1,
    tied: 2,
    changed_state: 6,
    alias: 5,
    write: 14,
    second_reader: 3,
    keyword: 12,
    swapped_operands: 2,
    odd_input: 2,
    non_finite_guard: 8,
    detour: 5,
}
