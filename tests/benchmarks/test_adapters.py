"""benchmarks/adapters.py, on a small model and without Inductor."""

import pytest

from benchmarks import models
from fp4pass.generation import adapters as following
from tests.support.checkpoints import tiny_model

pytest.importorskip("peft")


@pytest.fixture
def run(tmp_path, graphs, monkeypatch):
    from benchmarks import adapters

    def main(layers, answer, *flags):
        for name, size in {"SHORT": 8, "ANSWER": answer, "CHECKED": answer}.items():
            monkeypatch.setattr(models, name, size)
        model = tiny_model("qwen3", tie_word_embeddings=False, num_hidden_layers=layers)
        model.config.save_pretrained(tmp_path)
        monkeypatch.setattr("sys.argv", ["", str(tmp_path), "--device=cpu", *flags])
        adapters.main()

    return main


def test_every_row_is_measured_on_the_layered_runner(run, capsys, caplog):
    run(1, 20, "--tokens=8")
    out = capsys.readouterr().out
    assert out.count("s a step") == out.count("tokens/s") == 4 and "as a whole" not in caplog.text


def test_an_answer_without_the_adapter_fails_the_check(run, monkeypatch):
    real = following.Adapters.refresh

    def dropping(self):
        for _, twin in self._pairs if self._copied else ():  # once the decoder's own trial is over
            twin.lora_B["active"].weight.zero_()
        return real(self)

    monkeypatch.setattr(following.Adapters, "refresh", dropping)
    with pytest.raises(SystemExit, match="the answer is wrong"):
        run(8, 64, "--only=decode")  # one layer would add too little to the embeddings
