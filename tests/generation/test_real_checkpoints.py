"""Checkpoints written by the real producers, through chunked prompts, steps and a ragged batch."""

import pytest
import torch

import fp4pass
from tests.loading.test_real_checkpoints import BOUND, NAMES, expected, load
from tests.support.helpers import DEVICES, needs_shared, relative_error

pytestmark = needs_shared


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_logits_of_a_ragged_batch(name, device, padded):
    """Each row is a prefix of a stored sequence, and is then made to go on with that sequence.

    On a GPU the layers are compiled, and every pass is the replay of a CUDA graph.
    """
    model, want = load(name, device), expected(name)
    ids, oracle = want["input_ids"], want["logits_weight_only"]
    length, window = ids.shape[1], getattr(model.config, "sliding_window", None) or 0
    sources, lengths = [0, len(ids) - 1, 0], [length - 5, 1, length // 2]
    engine = fp4pass.Decoder(model, length, max_batch=4, compile=device == "cuda")._engine
    runner, found, wanted = engine.runner, [], []
    assert not engine.whole_because and lengths[0] > max(runner._buckets[-1], window)
    runner.start([ids[source, :n] for source, n in zip(sources, lengths, strict=True)])
    active = [0, 1, 2]
    while active:
        found += [runner.logits[row].clone() for row in active]
        wanted += [oracle[sources[row], lengths[row] - 1] for row in active]
        if active := [row for row in active if lengths[row] < length]:
            runner.append(ids[sources, [min(n, length - 1) for n in lengths]].to(device))
            runner.step(active)
            lengths = [n + (row in active) for row, n in enumerate(lengths)]
    assert relative_error(torch.stack(found), torch.stack(wanted)) < BOUND[device]
