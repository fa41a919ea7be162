"""Proofs are shared between graphs, but only where the question is the same."""

import gc
import weakref

import pytest
import torch

from fp4pass.graph.nodes import Unproved
from fp4pass.recognise import answers, slices
from tests.support import spellings as s
from tests.support.tracing import check


def test_a_layer_in_another_graph_is_not_traced_again(monkeypatch):
    x = torch.randn(3, 96)
    check(s.plain_linear(k=96, decode=s.buffer), x, tracer="export")
    monkeypatch.setattr(slices.Slice, "trace", lambda piece: pytest.fail("traced again"))
    assert check(s.plain_linear(k=96, decode=s.buffer), x, tracer="export").layers
    assert not check(
        s.plain_linear(k=96, decode=s.buffer, values=s.INT4), x, tracer="export"
    ).layers


def test_the_default_dtype_is_part_of_the_question():
    assert answers.get("dtype", torch.get_default_dtype) == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert answers.get("dtype", torch.get_default_dtype) == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_refusal_is_kept_without_what_it_was_about():
    def refuse(graph=torch.fx.Graph()):  # noqa: B008
        raise Unproved("no")

    reference = weakref.ref(refuse.__defaults__[0])
    with pytest.raises(Unproved, match="no"):
        answers.get("refusal", refuse)
    del refuse
    gc.collect()
    assert reference() is None
    with pytest.raises(Unproved, match="no"):
        answers.get("refusal", lambda: "yes")


def test_old_answers_are_dropped():
    for key in range(answers.MAX_ANSWERS + 1):
        answers.get(key, lambda: "old")
    assert answers.get(0, lambda: "new") == "new"
