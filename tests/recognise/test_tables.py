"""The values of a look-up table are guarded, wherever it is held and however the pass is run."""

import pytest
import torch
import torch.nn.functional as F

import fp4pass
from tests.support import spellings as s
from tests.support.helpers import relative_error
from tests.support.tracing import Module, both_tracers, check

X = torch.randn(3, 64, generator=torch.Generator().manual_seed(1))
CHANGED = "look-up table no longer holds"


def with_table(holder):
    table, model = torch.tensor(s.E2M1), s.plain_linear(decode=s.buffer)
    del model.table
    if holder == "closure":
        model.decode = lambda m, code: table[code.int()]
    else:
        model.table = table if holder == "attribute" else torch.nn.Parameter(table, False)
    return model, table


each_holder = pytest.mark.parametrize("holder", ["attribute", "parameter", "closure"])


@both_tracers
@each_holder
@torch.no_grad()
def test_a_changed_table_is_followed_or_refused(holder, tracer):
    model, table = with_table(holder)
    found = check(model, X, tracer=tracer)
    assert len(found.layers) == 1
    table[3] = 9
    if tracer == "compile":
        assert relative_error(found.run(X), model(X)) < 1e-5
    else:
        with pytest.raises(RuntimeError, match=CHANGED):
            found.run(X)


@each_holder
@torch.no_grad()
def test_under_lower_a_changed_table_is_refused(holder):
    def backend(module, inputs):
        assert fp4pass.lower(module, inputs).to_dict()["layers"]
        return module.forward

    model, table = with_table(holder)
    run = torch.compile(model, backend=backend, fullgraph=True)
    assert relative_error(run(X), model(X)) < 1e-5
    table[3] = 9
    with pytest.raises(RuntimeError, match=CHANGED):
        run(X)


@both_tracers
def test_a_table_that_holds_nan_equals_itself(tracer):
    model = Module(
        lambda m, x: F.linear(x, m.table[m.data.long()]),
        data=torch.randn(24, 64).to(torch.float8_e4m3fn).view(torch.uint8),
        table=torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float(),
    )
    assert check(model, X, tracer=tracer).layers == [("linear", "fp8_tensor")]
