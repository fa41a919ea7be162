"""benchmarks/diffusion.py, on a small model and without Inductor."""

import pytest
import torch

import fp4pass

pytest.importorskip("diffusers")


@pytest.fixture
def run(graphs, monkeypatch):
    from benchmarks import diffusion

    def main(*cases, blocks=1):
        for name, size in {"TEXT_TOKENS": 8, "UNTIMED": 1, "TIMED": 1}.items():
            monkeypatch.setattr(diffusion, name, size)
        monkeypatch.setitem(diffusion.CASES, "bf16", ("bf16", "eager", None))
        sizes = f"--device=cpu --pixels=32 --double-blocks=0 --single-blocks={blocks} --heads=1"
        monkeypatch.setattr("sys.argv", ["", *sizes.split(), "--cases", *cases])
        diffusion.main()

    return main


def test_each_case_is_measured_beside_bf16(run, capsys, graphs):
    run("nvfp4", "diffusers-nvfp4-recognised")
    assert capsys.readouterr().out.count("MiB of weights (0.28 of bf16's)") == 2
    assert [graph.code.count("fp4pass.lowered_linear") for graph in graphs] == [6, 6]


@pytest.mark.parametrize("factor", [0, 2])
def test_a_wrong_weight_fails_the_check(run, monkeypatch, factor):
    def spoil(model):
        for block in model.single_transformer_blocks:
            if block.proj_out.weight.dtype == torch.uint8:
                block.proj_out.weight_scale_2 *= factor

    monkeypatch.setattr(fp4pass, "prepack", spoil)
    with pytest.raises(SystemExit, match="nvfp4: the output is wrong"):
        run("nvfp4", blocks=8)
