import pytest
import torch

from fp4pass.generation import layered


@pytest.fixture
def padded(monkeypatch):
    """Small buckets, to which chunks are padded on the CPU too, as they are for a CUDA graph."""
    real = layered.LayeredRunner._prepare_prefill

    class Rerunning:
        def record(self, action, generator, warm_up=None):
            with torch.random.fork_rng([]):
                (warm_up or action)()
            return action

    def prepare(self):
        self._recorder = self._recorder or Rerunning()
        real(self)

    monkeypatch.setattr(layered, "BUCKETS", (4, 8))
    monkeypatch.setattr(layered, "_PASS_COST", 2)
    monkeypatch.setattr(layered.LayeredRunner, "_prepare_prefill", prepare)
