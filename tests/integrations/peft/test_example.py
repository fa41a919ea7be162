"""examples/fine_tune.py, on a small model."""

import re
import runpy

import pytest

from tests.cli.test_run import add_tokenizer
from tests.support.checkpoints import tiny_model
from tests.support.helpers import ROOT

pytest.importorskip("peft")


def test_the_loss_falls(tmp_path, monkeypatch, capsys):
    tiny_model().save_pretrained(add_tokenizer(tmp_path))
    monkeypatch.setattr("sys.argv", ["", str(tmp_path)])
    runpy.run_path(str(ROOT / "examples/fine_tune.py"), run_name="__main__")
    losses = list(map(float, re.findall(r"loss (\S+)", capsys.readouterr().out)))
    assert losses == sorted(losses, reverse=True) and losses[-1] < losses[0] / 2
