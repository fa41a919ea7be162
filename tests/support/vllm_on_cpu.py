"""vLLM's own config, model classes, loaders and collectives, on the CPU. Not for pytest's own process.

Its wheel has no CPU kernels, so the three that these models need besides ours are done here in plain
torch: attention, the gated delta rule and the routers' top-k.
"""

import contextlib
import functools
import gc
import inspect
import os
import pickle
import tempfile
from unittest import mock

import torch
import torch.nn.functional as F
from torch.fx.passes import split_module

OFFLINE = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
}
_CACHE = tempfile.TemporaryDirectory()


def attention(layer, query, key, value):
    query, key, value = (
        tensor.reshape(len(tensor), -1, layer.head_size).transpose(0, 1)
        for tensor in (query, key, value)
    )
    key, value = (t.repeat_interleave(len(query) // len(t), 0) for t in (key, value))
    positions = torch.arange(key.shape[1])
    back = positions[-query.shape[1] :, None] - positions
    hidden = (back < 0) | (back >= (layer.sliding_window or len(positions)))
    scores = (query @ key.mT * layer.impl.scale).masked_fill(hidden, -torch.inf)
    if (sinks := layer.impl.sinks) is not None:
        scores = torch.cat((scores, sinks.view(-1, 1, 1).expand(-1, len(back), 1)), -1)
    return (scores.softmax(-1)[..., : len(positions)] @ value).transpose(0, 1).flatten(1)


def paged_attention(layer, query, key, value):
    """For a batch of the engine's, with a dictionary from slots as the KV cache."""
    from vllm.forward_context import get_forward_context

    if not (batches := get_forward_context().attn_metadata):  # a warm-up
        return query
    batch, cache = batches[layer.layer_name], vars(layer).setdefault("slots", {})
    cache.update(zip(batch.slot_mapping.tolist(), torch.stack((key, value), 1), strict=True))
    size, outputs = layer.kv_cache.shape[2], []
    queries = query.split(batch.query_start_loc.diff().tolist())
    for new, blocks, length in zip(
        queries, batch.block_table.tolist(), batch.seq_lens, strict=True
    ):
        past = torch.stack([cache[blocks[i // size] * size + i % size] for i in range(length)])
        outputs.append(attention(layer, new, *past.unbind(1)))
    return torch.cat(outputs)


def gated_delta_net(layer, hidden_states):
    x, heads, size = hidden_states, len(layer.A_log), layer.head_k_dim
    keys, values = layer.key_dim // layer.tp_size, layer.value_dim // layer.tp_size
    mixed, z = layer.in_proj_qkvz(x)[0].split([2 * keys + values, values], -1)
    b, a = layer.split_ba(layer.in_proj_ba(x)[0])
    taps = layer.conv1d.weight
    mixed = F.conv1d(F.pad(mixed.T, (taps.shape[-1] - 1, 0)), taps, groups=len(taps))
    q, k, v = F.silu(mixed).T.split([keys, keys, values], -1)
    q, k = (t.unflatten(1, (-1, size)).repeat_interleave(heads * size // keys, 1) for t in (q, k))
    q, k = (t * (t.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for t in (q, k))
    v = v.unflatten(1, (heads, -1))
    decay = (-layer.A_log.exp() * F.softplus(a + layer.dt_bias)).exp()
    state, outputs = torch.zeros(heads, size, v.shape[-1]), []
    for t in range(len(x)):
        state = state * decay[t, :, None, None]
        change = (v[t] - (k[t, :, None] @ state)[:, 0]) * b[t, :, None].sigmoid()
        state = state + k[t, :, :, None] * change[:, None]
        outputs.append((q[t, :, None] @ state)[:, 0] * size**-0.5)
    return layer._output_projection(torch.stack(outputs), z.unflatten(1, (heads, -1)))


def top_k(weights, ids, _, logits, renormalize):
    weights, chosen = logits.float().softmax(-1).topk(ids.shape[1])
    return weights / (weights.sum(-1, keepdim=True) if renormalize else 1), chosen.to(ids.dtype)


def _import_vllm(attend):
    os.environ.update(
        VLLM_TARGET_DEVICE="cpu",
        VLLM_CACHE_ROOT=_CACHE.name,
        CUDA_VISIBLE_DEVICES="",  # with which vLLM takes Triton without a driver
        **OFFLINE,
    )
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.layers.fused_moe import config
    from vllm.model_executor.layers.fused_moe.router import fused_topk_router
    from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn
    from vllm.model_executor.models import registry
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

    Attention.forward = attend
    qwen_gdn_linear_attn.QwenGatedDeltaNetAttention.forward = gated_delta_net
    fused_topk_router.vllm_topk_softmax = top_k
    # vLLM's own CPU kernels take neither experts without a gate nor an FP8 KV cache.
    config.current_platform = mock.Mock(wraps=config.current_platform, is_xpu=lambda: True)
    CPUAttentionBackend.supports_kv_cache_dtype = lambda dtype: True
    registry._run_in_subprocess = lambda inspect: inspect()  # saves importing vLLM for each model
    gc.freeze()  # vLLM collects twice for each model


def prepare_engine():
    """Let `LLM` run in this process, with the Triton kernels of its runner in the interpreter."""
    os.environ.update(TRITON_INTERPRET="1", VLLM_ENABLE_V1_MULTIPROCESSING="0")
    _import_vllm(paged_attention)
    from vllm import _cpu_ops

    from tests.support import interpreting

    interpreting.pytest_configure()
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    torch.ops._C.init_cpu_memory_env = lambda nodes: None


@functools.cache
def start():
    """Join vLLM to the ranks' process group, and let it find its plugins."""
    _import_vllm(attention)
    from vllm.distributed import init_distributed_environment
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    rank = torch.distributed.get_rank()
    init_distributed_environment(torch.distributed.get_world_size(), rank, "", rank, "gloo")


def engine_config(folder, **arguments):
    """What the engine would send its workers, after the same round through pickle."""
    start()
    from vllm import EngineArgs

    defaults = {
        "quantization": "fp4pass",
        "dtype": "float32",
        "skip_tokenizer_init": True,
        "language_model_only": True,
        "max_model_len": 64,
        "enforce_eager": True,
        "compilation_config": {"custom_ops": ["none"]},
    }
    config = EngineArgs(str(folder), **defaults | arguments).create_engine_config()
    return pickle.loads(pickle.dumps(config))


def compile_as_on_a_gpu(config):
    """vLLM's CPU platform leaves out its own backend, with its passes and ranges of tokens."""
    from vllm import ir
    from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
    from vllm.config import CompilationMode

    compilation = config.compilation_config
    compilation.mode, compilation.backend = CompilationMode.VLLM_COMPILE, "inductor"
    compilation.splitting_ops, compilation.compile_sizes = [], []
    ir.set_default_torch_wrap(True)
    config.kernel_config.ir_op_priority.set_default()
    FixFunctionalizationPass.__call__ = lambda *_: None  # which is for vLLM's CUDA ops alone
    split = split_module.split_module
    if "tuple_return" not in inspect.signature(split).parameters:  # vLLM expects a later torch
        split_module.split_module = lambda *args, tuple_return, **rest: split(*args, **rest)


@contextlib.contextmanager
def loaded(folder, edit=None, **arguments):
    """vLLM's model, as its worker loads it. Without tensor parallelism, each rank has its own."""
    config = engine_config(folder, **arguments)
    if edit:
        edit(config)
    from vllm.config import set_current_vllm_config
    from vllm.distributed import destroy_model_parallel, initialize_model_parallel
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.model_loader import get_model

    with set_current_vllm_config(config), torch.no_grad():
        initialize_model_parallel(config.parallel_config.tensor_parallel_size)
        try:
            model = get_model(vllm_config=config)
            with set_forward_context(None, config):
                yield model
        finally:
            destroy_model_parallel()


def logits(model, ids):
    from vllm.forward_context import get_forward_context

    def of(sequence):
        get_forward_context().moe_layer_index = 0
        hidden = model(input_ids=sequence, positions=torch.arange(len(sequence)))
        return model.compute_logits(hidden)

    return torch.stack([of(sequence) for sequence in ids])
