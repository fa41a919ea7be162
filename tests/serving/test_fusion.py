"""The plugin's fusions: on graphs of vLLM's ops, and through vLLM's own compiler."""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx

from fp4pass import samples
from fp4pass.graph import text
from fp4pass.kernels.tiling import tile_scales
from fp4pass.lowering.choice import choose
from fp4pass.lowering.formats import FORMATS
from fp4pass.lowering.problem import Problem
from fp4pass.lowering.targets import ARCHS, Target
from fp4pass.serving import fusion
from tests.support import checkpoints, ranks, vllm_on_cpu
from tests.support.helpers import relative_error
from tests.support.vllm_engine import needs_vllm

pytestmark = needs_vllm

WIDTH, EPS = 128, 1e-6
PARTS = "data", "scale", "factor", "input_scale", "bias"


@pytest.fixture(scope="module")
def rank(tmp_path_factory):
    with ranks.started(1, tmp_path_factory.mktemp("ranks")) as started:
        yield lambda function, *args: started.run(function, *args)[0]


def silu_and_mul(y):
    return F.silu(y[..., : y.shape[-1] // 2]) * y[..., y.shape[-1] // 2 :]


def add_norm(x, residual, weight):
    return torch.ops.vllm_ir.fused_add_rms_norm(x, residual, weight, EPS)


def layer(linear, x, residual, norm, gate=silu_and_mul, first_norm=add_norm):
    """What vLLM compiles between two attentions."""
    x, residual = first_norm(linear("out", x), residual, norm)
    x, residual = add_norm(linear("down", gate(linear("gate_up", x))), residual, norm)
    return linear("qkv", x), residual


def _fused(
    _, model=layer, format="nvfp4", stored=None, most=64, fusions=fusion.FUSIONS, **settings
):
    """The fused graph as text, and its largest error beside the source, at another count."""
    vllm_on_cpu.start()
    torch.manual_seed(0)
    dtype, inner = settings.get("dtype", torch.float32), settings.get("inner", WIDTH)
    texts = format, settings.get("scheme", "16bit"), settings.get("preferences", "")
    shapes = {"out": (WIDTH, WIDTH), "gate_up": (2 * inner, WIDTH), "down": (WIDTH, inner)}
    shapes["qkv"] = 64, WIDTH
    weights = {name: samples.random_projection(format, *shape) for name, shape in shapes.items()}
    weights = {name: stored(w) if stored else w for name, w in weights.items()}
    tensors = [tensor for weight in weights.values() for tensor in weight[1:6]]

    def source(x, residual, norm, *tensors):
        def linear(name, x):
            first = 5 * list(weights).index(name)
            return torch.ops.fp4pass.linear(x, *tensors[first : first + 5], *texts)

        return model(linear, x, residual, norm)

    def arguments(tokens):
        x, residual, norm = (torch.randn(n, WIDTH, dtype=dtype) for n in (tokens, tokens, 1))
        return x, residual, norm[0].clone(), *tensors

    module = make_fx(source, select_decomp_table(), tracing_mode="fake")(*arguments(5))
    names = ["x", "residual", "norm", *(f"{name}_{part}" for name in weights for part in PARTS)]
    for node, name in zip(module.graph.find_nodes(op="placeholder"), names, strict=True):
        node.name = name
    fusion.fuse(module, most, fusions)
    module.recompile()
    given = arguments(3)
    return text.show(module), max(map(relative_error, module(*given), source(*given)))


def fused(rank, **settings):
    return rank(functools.partial(_fused, **settings))


def launches(graph):
    """For each fused linear, what it took."""
    calls = (line.split(", ") for line in graph.splitlines() if "= fused_linear(" in line)
    given = ((norm, gate, residual) for *_, norm, _, _, gate, residual, _, _ in calls)
    used = ([arg not in ("None", "''") for arg in args] for args in given)
    return ["+".join(itertools.compress(fusion.FUSIONS, flags)) for flags in used]


ALL = ["residual", "norm+activation", "residual", "norm"]
GOLDEN = """
%0 = fused_linear(x, [out_data], [out_scale], [out_factor], [None], nvfp4, None, 0.0, 0.0, '', residual, cpu, reference)
%1 = getitem(%0, 0)
%2 = slice(gate_up_data, 0, 128, 256, 1)
%3 = slice(gate_up_data, 0, 0, 128, 1)
%4 = slice(gate_up_scale, 0, 128, 256, 1)
%5 = slice(gate_up_scale, 0, 0, 128, 1)
%6 = fused_linear(%1, [%2, %3], [%4, %5], [gate_up_factor, gate_up_factor], [None, None], nvfp4, norm, 1e-06, 0.0, silu, None, cpu, reference)
%7 = getitem(%6, 0)
%8 = fused_linear(%7, [down_data], [down_scale], [down_factor], [None], nvfp4, None, 0.0, 0.0, '', %1, cpu, reference)
%9 = getitem(%8, 0)
%10 = fused_linear(%9, [qkv_data], [qkv_scale], [qkv_factor], [None], nvfp4, norm, 1e-06, 0.0, '', None, cpu, reference)
%11 = getitem(%10, 0)
return %11, %9
"""


def test_a_layer_is_four_launches(rank):
    graph, error = fused(rank)
    assert graph == GOLDEN.strip()
    assert error < 1e-5


def with_own_scales_and_a_bias(weight):
    factors = weight.global_scale * (1 + torch.rand(weight.n))
    return weight._replace(global_scale=factors, bias=torch.randn(weight.n))


def with_tiled_scales(weight):
    return weight._replace(scale=tile_scales(weight.scale))


def gated_by(function):
    return functools.partial(layer, gate=function)


def gelu_and_mul(y, approximate="none"):
    return F.gelu(y[:, :WIDTH], approximate=approximate) * y[:, WIDTH:]


@pytest.mark.parametrize(
    "settings",
    [
        *({"format": format} for format in FORMATS),
        {"stored": with_own_scales_and_a_bias},
        {"stored": with_tiled_scales},
        {"model": gated_by(gelu_and_mul)},
        {"model": gated_by(functools.partial(gelu_and_mul, approximate="tanh"))},
    ],
)
def test_each_half_keeps_its_scales_and_the_gate_its_function(rank, settings):
    graph, error = fused(rank, **settings)
    assert launches(graph) == ALL and error < 1e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_in_16_bits(rank, dtype):
    graph, error = fused(rank, dtype=dtype)
    assert launches(graph) == ALL and error < 2 * torch.finfo(dtype).eps


def halves_swapped(y):
    return F.silu(y[:, WIDTH:]) * y[:, :WIDTH]


def halves_interleaved(y):
    return F.silu(y[:, 0::2]) * y[:, 1::2]


def sharper_gate(y):
    return y[:, :WIDTH] * torch.sigmoid(1.702 * y[:, :WIDTH]) * y[:, WIDTH:]


def gate_read_twice(y):
    gate = y[:, :WIDTH]
    return F.silu(gate) * y[:, WIDTH:] + gate


def float32_norm(x, residual, weight):
    return add_norm(x, residual, weight.float() + 1)


def partial_norm(x, residual, weight):
    return torch.ops.vllm_ir.fused_add_rms_norm(x, residual, weight, EPS, WIDTH // 2)


def norm_without_a_weight(x, residual, weight):
    return add_norm(x, residual, None)


def norm_read_twice(x, residual, weight):
    x, residual = add_norm(x, residual, weight)
    return x, residual * x


def norm_after_a_reduction(x, residual, weight):
    return add_norm(x * 2, residual, weight)


UNGATED, UNNORMED = ["residual", "norm", "residual", "norm"], ["activation", "residual", "norm"]
NEAR_MISSES = [
    *(
        ({"model": gated_by(gate)}, UNGATED)
        for gate in (halves_swapped, halves_interleaved, sharper_gate, gate_read_twice)
    ),
    ({"format": "fp8_block", "inner": 192}, UNGATED),
    ({"stored": with_tiled_scales, "inner": 192}, UNGATED),
    *(
        ({"model": functools.partial(layer, first_norm=norm)}, UNNORMED)
        for norm in (partial_norm, norm_without_a_weight, norm_read_twice, norm_after_a_reduction)
    ),
    ({"model": functools.partial(layer, first_norm=float32_norm), "dtype": torch.half}, UNNORMED),
    ({"fusions": ["activation"]}, ["activation"]),
    ({"fusions": ["norm", "residual"]}, UNGATED),
    ({"most": 65}, []),
    ({"preferences": "batch_invariant=True"}, []),
    ({"format": "mxfp8", "scheme": "mxfp8", "preferences": "activations=checkpoint"}, []),
]


@pytest.mark.parametrize(("settings", "expected"), NEAR_MISSES)
def test_what_is_not_the_formula_stays(rank, settings, expected):
    graph, error = fused(rank, **settings)
    assert launches(graph) == expected
    assert error < (2e-3 if "dtype" in settings else 1e-5)


def two_added(linear, x, residual, norm):
    return (linear("out", x) + linear("down", residual),)


def test_of_two_linears_that_are_added_one_takes_the_sum(rank):
    graph, error = fused(rank, model=two_added)
    assert launches(graph) == ["residual"] and error < 1e-5


@pytest.mark.parametrize(
    ("format", "scheme", "arch", "tokens"),
    [
        ("nvfp4", "nvfp4", "sm90", 64),
        ("fp8_block", "fp8_group", "sm90", 16),
        ("nvfp4", "nvfp4", "sm120", 16),
        ("nvfp4", "nvfp4", "sm75", 0),
    ],
)
def test_fusion_ends_where_another_backend_takes_over(format, scheme, arch, tokens):
    problem = Problem("linear", FORMATS[format], 4096, 4096, torch.float16, input_scheme=scheme)
    target = Target.of(ARCHS[arch], assume_installed=True)
    assert fusion.fused_tokens(problem, choose(problem, target), target) == tokens


def _compiled(_, folder):
    """The calls of our ops for each count of tokens, and the logits."""
    vllm_on_cpu.start()
    from vllm.compilation.passes.inductor_pass import CallableInductorPass

    seen, found = [], []

    def edit(config):
        vllm_on_cpu.compile_as_on_a_gpu(config)
        own = CallableInductorPass(lambda graph: seen.append(graph), uuid="the user's")
        config.compilation_config.inductor_compile_config["post_grad_custom_post_pass"] = own

    with vllm_on_cpu.loaded(folder, edit, max_num_batched_tokens=128) as model:
        for tokens in (65, 64, 1):
            ids = checkpoints.IDS.flatten().repeat(1, 3)[:, :tokens]
            logits = vllm_on_cpu.logits(model, ids)[0]
            with torch.profiler.profile() as profile:  # a first call would also show the tracing
                vllm_on_cpu.logits(model, ids)
            calls = [event.name for event in profile.events() if event.name.startswith("fp4pass::")]
            found.append((calls, logits.numpy()))
    return found, len(seen)


def test_vllm_compiles_a_fused_graph_for_few_tokens_and_keeps_the_users_pass(rank, tmp_path):
    expected = checkpoints.write(tmp_path, family="qwen3")[0]
    found, passes = rank(_compiled, tmp_path)
    (many, _), (most, _), (one, _) = found
    assert many == ["fp4pass::linear"] * 4 and passes == 2
    assert one == most == ["fp4pass::fused_linear"] * 3 + ["fp4pass::linear"]
    for _, logits in found:
        actual = torch.from_numpy(logits[: len(expected)])
        assert relative_error(actual, expected[: len(actual)]) < 1e-5


def _ranges(_, folder, options):
    vllm_on_cpu.start()
    from vllm.config import get_current_vllm_config

    settings = {"max_num_batched_tokens": 128, "additional_config": {"fp4pass": options}}
    with vllm_on_cpu.loaded(folder, vllm_on_cpu.compile_as_on_a_gpu, **settings):
        return get_current_vllm_config().compilation_config.compile_ranges_endpoints


@pytest.mark.parametrize(
    ("layout", "family", "options", "ends"),
    [
        ("modelopt_nvfp4", "qwen3", {"fusions": "activation"}, [64, 128]),
        ("modelopt_nvfp4", "qwen3", {"fusions": "none"}, [128]),
        ("modelopt_nvfp4", "qwen3", {"batch_invariant": True}, [128]),
        ("modelopt_nvfp4", "llama", {}, [128]),  # on the transformers backend
        ("stacked_mxfp4", "gpt_oss", {}, [128]),
    ],
)
def test_no_graph_is_added_where_nothing_can_be_fused(
    rank, tmp_path, layout, family, options, ends
):
    checkpoints.write(tmp_path, layout, family)
    assert rank(_ranges, tmp_path, options) == ends
