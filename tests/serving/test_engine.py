"""vLLM's whole engine with the plugin: a prefill and a decode step, alone and in a batch."""

import pytest

from tests.support import vllm_engine
from tests.support.helpers import needs_shared, relative_error

pytestmark = [needs_shared, vllm_engine.needs_vllm]


def check(name, folder, device, bound, **arguments):
    """Compare the log-probabilities less their mean, which would hide most of an error."""
    expected = vllm_engine.produced(name, folder)
    log, found = vllm_engine.run(folder, expected["input_ids"], device, **arguments)
    logits = expected["logits_weight_only"][:, -2:]
    for kind in ("together", "alone"):
        actual, wanted = (t - t.mean(-1, keepdim=True) for t in (found[kind], logits))
        assert relative_error(actual, wanted) < bound, kind
    assert log.count("quantized layers on") == 1
    return log


def test_on_the_cpu(tmp_path):
    check(
        *("ct_nvfp4_qwen3_moe", tmp_path, "cpu", 1e-5),
        dtype="float32",
        enforce_eager=True,
        compilation_config={"custom_ops": ["none"]},
        kernel_config={"enable_jit_warmup": False},
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "is_fused"),
    [
        ("ct_nvfp4a16_qwen3", True),
        ("modelopt_nvfp4_qwen3_moe", True),
        ("finegrained_fp8_qwen3", True),
        ("gpt_oss_mxfp4", False),  # which has no quantized linear
        ("modelopt_nvfp4_qwen3_5_moe", False),  # which vLLM does not compile; with a shared expert
    ],
)
def test_compiled_and_in_cuda_graphs(tmp_path, name, is_fused):
    """bfloat16 alone moves these logits by 0.01, and a swapped scale or projection by over 0.25."""
    log = check(
        *(name, tmp_path, "cuda", 0.03),
        dtype="bfloat16",
        kv_cache_dtype="bfloat16",
        gpu_memory_utilization=0.05,
        attention_backend="TRITON_ATTN",  # which takes these small heads, and sinks, on every GPU
        compilation_config={"cudagraph_capture_sizes": [1, 2, 16, 32]},
        additional_config={"gdn_prefill_backend": "triton", "fp4pass": {"activations": "16bit"}},
    )
    assert "no kernel fits" not in log
    assert ("fused linears for 1 to 64 tokens" in log) == is_fused
