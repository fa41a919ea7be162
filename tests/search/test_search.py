"""A minute of the search, and that the search can fail."""

import re

import pytest
import torch

import fp4pass
from tests.search import campaign
from tests.search.check import check
from tests.search.generate import generate
from tests.search.oracle import Shadows, disagreement
from tests.search.program import Line, Program
from tests.search.settings import searching

SEEDS = range(200)
aten = torch.ops.aten


@pytest.fixture(scope="module", autouse=True)
def settings():
    with searching():
        yield


def all_fusions():
    program = torch.export.export(torch.nn.Identity(), (torch.ones(1),))
    with pytest.raises(fp4pass.Error, match="unknown fusion") as error:
        fp4pass.rewrite(program, fusions="?")
    return set(re.findall(r"\w+", str(error.value).partition("some of")[2]))


def test_no_program_is_rewritten_wrongly_and_every_fusion_is_tried():
    records = list(map(campaign.run_seed, SEEDS))
    failing = [group[0] for group in campaign.distinct_failures(records).values()]
    assert not failing, "\n".join(map(campaign.failing_program, failing))
    fired = {name for record in records for name in record.get("fusions", ())}
    assert fired >= all_fusions(), "each fusion needs a pattern: see docs/search.md"
    for tracer in ("dynamo", "export"):
        assert sum(tracer in record["tracers"] for record in records) > 0.8 * len(SEEDS)


def test_a_seed_has_one_program():
    assert [generate(seed) for seed in range(10)] == [generate(seed) for seed in range(10)]


def plant(monkeypatch, edit):
    """`rewrite` goes on to call `edit` with each node."""

    def rewrite(*args, real=fp4pass.rewrite, **options):
        program, report = real(*args, **options)
        for node in list(program.graph.nodes):
            edit(node)
        program.graph_module.recompile()
        return program, report

    monkeypatch.setattr(fp4pass, "rewrite", rewrite)


def retargeted(old, new):
    def edit(node):
        if node.target == old:
            node.target = new

    return edit


def test_a_planted_fault_is_found_and_shrunk(monkeypatch):
    plant(monkeypatch, retargeted(aten.add.Tensor, aten.sub.Tensor))
    record = next(record for record in map(campaign.run_seed, SEEDS) if "failure" in record)
    failure = record["failure"]
    assert (failure["tracer"], failure["kind"]) == ("export", "wrong value")
    assert len(failure["source"]) < len(generate(record["seed"]).source())
    assert len(re.findall(r"^ {8}\w+ = ", failure["source"], re.MULTILINE)) <= 2
    source = campaign.failing_program(record)
    assert check(source).failures
    monkeypatch.undo()
    assert not check(source).failures


def casts_to(old, new):
    def edit(node):
        if node.target == aten._assert_tensor_metadata.default:
            node.graph.erase_node(node)
        elif node.target == aten.to.dtype and node.args[1] == old:
            node.update_arg(1, new)

    return edit


def unwritten(node):
    if node.target == aten.mul_.Tensor:
        node.update_arg(1, 1)


def unguarded(node):
    if node.target == aten.nan_to_num.default:
        node.update_arg(1, torch.nan)


HALF, BFLOAT, FLOAT = torch.float16, torch.bfloat16, torch.float32
PLANTED = {
    "rounds less": ("(x.to(torch.bfloat16) * 3 + 1).double()", casts_to(BFLOAT, FLOAT), None),
    "overflows less": ("(x.to(torch.float16) * 1e5).double()", casts_to(HALF, FLOAT), None),
    "rounds more": ("(x.to(torch.float32) * 3).double()", casts_to(FLOAT, HALF), "wrong value"),
    "loses a bias": ("(x.to(torch.float32) + 1e3).double()", casts_to(FLOAT, HALF), "wrong value"),
    "overflows": ("(x.to(torch.bfloat16) * 1e5).double()", casts_to(BFLOAT, HALF), "wrong value"),
    "another dtype": ("x.to(torch.float16)", casts_to(HALF, FLOAT), "wrong type"),
    "keeps a NaN": ("x.log().nan_to_num(0.0)", unguarded, "wrong value"),
    "skips a write": ("x.mul_(2) * 0", unwritten, "wrong value"),
}


@pytest.mark.parametrize(("expression", "edit", "kind"), PLANTED.values(), ids=PLANTED)
def test_the_oracle(expression, edit, kind, monkeypatch):
    plant(monkeypatch, edit)
    program = Program(
        inputs=[Line("x = torch.randn(n, 32, dtype=torch.float64)", "")],
        body=[Line(f"y = {expression}", "")],
        outputs=["y"],
        sizes=[3],
    )
    verdict = check(program.source(), ["export"])
    assert verdict.tracers == ["export"]
    assert [failure.kind for failure in verdict.failures] == ([kind] if kind else [])


def test_the_oracle_moves_an_exponent_that_is_read_from_the_bits():
    """A maximum that is one rounding from a power of two may take either MX scale."""
    shadows, x = Shadows(64), torch.tensor([127.0, 100.0], dtype=torch.bfloat16)
    with shadows:
        scale = ((x * 2.01).float().view(torch.int32) >> 23 << 23).view(torch.float32)
    assert [set(column) for column in shadows.of(scale).T.tolist()] == [{128, 256}, {128}]


def test_the_oracle_rounds_on_after_an_overflow_that_a_rewrite_may_avoid():
    """A GPU casts this divisor to infinity. The CPU does not, and rounds twice among subnormals."""
    shadows, x, divisor = Shadows(64), torch.tensor([3.0], dtype=HALF), torch.tensor(1e8)
    with shadows:
        on_cpu = x / divisor * 0.6
    on_gpu = x / divisor.half() * 0.6
    assert (on_cpu.item(), on_gpu.item()) == (2**-24, 0)
    assert not disagreement(on_cpu, on_gpu, shadows.of(on_cpu))
    assert disagreement(on_cpu * 16, on_gpu, shadows.of(on_cpu))


@pytest.mark.parametrize(("values", "tracers"), [("x", ["export"]), ("x.repeat(1, 1, 4, 1)", [])])
def test_attention_with_more_values_than_keys_is_no_program(values, tracers):
    program = Program(
        inputs=[Line("x = torch.randn(1, 2, n, 16)", "")],
        body=[Line(f"y = F.scaled_dot_product_attention(x, x, value={values})", "")],
        outputs=["y"],
        sizes=[3],
    )
    assert check(program.source(), ["export"]).tracers == tracers
