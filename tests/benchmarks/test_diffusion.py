"""benchmarks/diffusion.py, on a small model and without Inductor."""

import pytest
import torch

import fp4pass

pytest.importorskip("diffusers")


@pytest.fixture
def run(graphs, monkeypatch):
    from benchmarks import diffusion

    def main(*cases):
        for name, size in {"TEXT_TOKENS": 8, "UNTIMED": 1, "TIMED": 1}.items():
            monkeypatch.setattr(diffusion, name, size)
        monkeypatch.setitem(diffusion.CASES, "bf16", ("bf16", "eager", None))
        sizes = "--device=cpu --pixels=32 --double-blocks=0 --single-blocks=1 --heads=1"
        monkeypatch.setattr("sys.argv", ["", *sizes.split(), "--cases", *cases])
        diffusion.main()

    return main


def test_each_case_is_measured_beside_bf16(run, capsys):
    run("nvfp4", "diffusers-nvfp4-recognised")
    assert capsys.readouterr().out.count("MiB of weights (0.28 of bf16's)") == 2


def test_a_wrong_weight_fails_the_check(run, monkeypatch):
    def spoil(model):
        layer = model.single_transformer_blocks[0].proj_out
        if layer.weight.dtype == torch.uint8:
            layer.weight_scale_2 *= 30

    monkeypatch.setattr(fp4pass, "prepack", spoil)
    with pytest.raises(SystemExit, match="nvfp4: the output is wrong"):
        run("nvfp4")
