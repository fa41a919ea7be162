import pytest

from fp4pass import torch_private
from tests.support.helpers import TEST_ALL

_INDUCTOR = torch_private.compile_with_inductor


@pytest.fixture
def graphs(graphs, monkeypatch):
    """With FP4PASS_TEST_ALL, Inductor gets them too."""

    def keep_and_compile(module, *rest):
        graphs.append(module)
        return _INDUCTOR(module, *rest)

    if TEST_ALL:
        monkeypatch.setattr(torch_private, "compile_with_inductor", keep_and_compile)
    return graphs
