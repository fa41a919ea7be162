"""The search asks nothing of a top-k that torch leaves open, and still finds other wrong picks."""

import pytest

from fp4pass.ops import routing
from tests.search import weights
from tests.search.check import check
from tests.search.program import Line, Program
from tests.search.test_search import settings  # noqa: F401


@pytest.mark.parametrize(("logits", "fails"), [("randn", True), ("zeros", False)])
def test_planted_picks(logits, fails, monkeypatch):
    monkeypatch.setattr(routing, "_largest", lambda values, count: values.topk(3)[1][:, 1:] + 0)
    weight = weights.quant_weight("fp8_tensor", (4, 32, 32))
    program = Program(
        state=[Line(f"self.experts = fp4pass.QuantExperts({weight}, {weight}, {weight})", "")],
        inputs=[Line("x = torch.randn(n, 32)", ""), Line(f"logits = torch.{logits}(n, 4)", "")],
        body=[
            Line("top = logits.softmax(-1).topk(2)", ""),
            Line("y = self.experts(x, top[1], top[0])", ""),
        ],
        outputs=["y"],
        sizes=[3],
        options={"fusions": "routing", "allowed_backends": ["reference"]},
    )
    verdict = check(program.source(), ["export"])
    assert verdict.reports[0]["fused"]
    assert [failure.kind for failure in verdict.failures] == ["wrong value"] * fails
