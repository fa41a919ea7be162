"""Runs vLLM's engine with the plugin, in a process of its own, and saves its log-probabilities.

python -m tests.support.vllm_engine FOLDER DEVICE ARGUMENTS
"""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support import vllm_on_cpu
from tests.support.helpers import ROOT, SHARED

needs_vllm = pytest.mark.skipif(
    not importlib.util.find_spec("vllm"), reason="vLLM is not installed"
)


def produced(name, folder):
    """Copy a real producer's checkpoint without its expected values, which vLLM would load too."""
    source = SHARED / "checkpoints" / name
    for file in [*source.glob("*.json"), source / "model.safetensors"]:
        shutil.copyfile(file, folder / file.name)
    return load_file(source / "expected.safetensors")


def run(folder, ids, device, **arguments):
    """The engine's log, and its log-probabilities after each of `ids`' last tokens, by kind of step."""
    (folder / "ids.txt").write_text(json.dumps(ids.tolist()))
    command = [sys.executable, "-m", __name__, str(folder), device, json.dumps(arguments)]
    environment = {**os.environ, **vllm_on_cpu.OFFLINE, "VLLM_CACHE_ROOT": str(folder / "cache")}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    steps = json.loads((folder / "logprobs.txt").read_text())
    return done.stdout + done.stderr, {kind: torch.tensor(values) for kind, values in steps.items()}


def main(folder, device, arguments):
    if device == "cpu":
        vllm_on_cpu.prepare_engine()
    from vllm import LLM, SamplingParams

    llm = LLM(
        str(folder),
        quantization="fp4pass",
        skip_tokenizer_init=True,
        language_model_only=True,
        enable_prefix_caching=False,
        max_model_len=64,
        max_num_seqs=4,
        max_logprobs=-1,
        kv_cache_memory_bytes=1 << 26,
        **arguments,
    )

    def steps(sequences):
        """Prefill all but the last token, and make the engine pick that one and decode it."""
        prompts = [{"prompt_token_ids": ids[:-1]} for ids in sequences]
        forced = [
            SamplingParams(
                temperature=0,
                max_tokens=2,
                logprobs=-1,
                allowed_token_ids=ids[-1:],
                ignore_eos=True,
                detokenize=False,
            )
            for ids in sequences
        ]
        return [
            [[step[token].logprob for token in sorted(step)] for step in result.outputs[0].logprobs]
            for result in llm.generate(prompts, forced, use_tqdm=False)
        ]

    sequences = json.loads((folder / "ids.txt").read_text())
    found = {"together": steps(sequences), "alone": [steps([ids])[0] for ids in sequences]}
    (folder / "logprobs.txt").write_text(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3]))
