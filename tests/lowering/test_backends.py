"""Every backend that this GPU can run, through the pass, against the reference."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fp4pass
from fp4pass.kernels import codec, reference, widening
from fp4pass.kernels.operands import Projection
from fp4pass.kernels.tiling import tile_scales
from fp4pass.lowering import warm_up
from fp4pass.lowering.formats import FORMATS, INPUT_SCHEMES
from fp4pass.lowering.targets import arch_of
from fp4pass.state import QuantLayer
from tests.support import refusals
from tests.support.helpers import (
    experts_block,
    projection,
    random_experts,
    random_routing,
    random_weight,
    relative_error,
)

pytestmark = pytest.mark.gpu
BF16, FP16, E4M3 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
FP8_KINDS = [
    ("fp8_tensor", "fp8_tensor"),
    ("fp8_tensor", "fp8_token"),
    ("fp8_channel", "fp8_token"),
    ("fp8_block", "fp8_group"),
]
CASES = [
    *(("marlin", format, "16bit", BF16) for format in FORMATS),
    *(("marlin", format, "16bit", FP16) for format in ("nvfp4", "fp8_channel", "fp8_block")),
    ("deepgemm", "fp8_block", "fp8_group", BF16),
    *((backend, *kind, BF16) for backend in ("cublas", "triton") for kind in FP8_KINDS),
    *(("cublas", *kind, FP16) for kind in FP8_KINDS),
    *((backend, "nvfp4", "nvfp4", BF16) for backend in ("direct", "triton", "cutlass", "cublas")),
    ("triton", "mxfp4", "mxfp4", BF16),
]
each_case = pytest.mark.parametrize(("backend", "format", "scheme", "dtype"), CASES, ids=str)


def declaring(scheme):
    static = {"nvfp4": 0.004, "fp8_tensor": 0.03}
    return {"input_scheme": scheme, "input_scale": static.get(scheme)}


def require(backend, module, dtype):
    for layer in module.modules():
        for problem in layer.problems(dtype) if isinstance(layer, QuantLayer) else ():
            refusals.require(backend, problem)


def only_on(backend, module, dtype=BF16, **options):
    require(backend, module, dtype)
    return fp4pass.prepack(module, allowed_backends=[backend], **options)


def run_and_compare(module, args, backend, bound):
    """Converting on each call, then prepacked, compiled and replayed from a CUDA graph."""
    require(backend, module, args[0].dtype)
    options = {"allowed_backends": [backend], "activations": "checkpoint"}
    exact = fp4pass.prepack(
        copy.deepcopy(module), allowed_backends=["reference"], activations="checkpoint"
    )
    expected = exact(args[0].float(), *args[1:])
    module, args = module.cuda(), [arg.cuda() for arg in args]
    program, _ = fp4pass.rewrite(torch.export.export(module, tuple(args)), **options)
    assert relative_error(program.module()(*args), expected) < bound
    fp4pass.prepack(module, **options)
    compiled = torch.compile(module, backend="fp4pass", fullgraph=True, mode="reduce-overhead")
    with torch.no_grad():
        for _ in range(3):
            assert relative_error(compiled(*args), expected) < bound


def linear_for(backend, format, scheme):
    n, k = (200, 608) if backend in ("marlin", "triton") else (384, 640)
    return fp4pass.QuantLinear(random_weight(format, n, k, **declaring(scheme)), torch.randn(n))


def experts_for(backend, format, scheme):
    hidden, width = (288, 160) if backend in ("marlin", "triton") else (384, 256)
    return random_experts(format, 6, hidden, width, bias=True, **declaring(scheme))


LAYERS = {"linear": linear_for, "experts": experts_for}


@each_case
def test_linear(backend, format, scheme, dtype):
    module = linear_for(backend, format, scheme).to(dtype)
    # A library's product is rounded, and then rounded again with its bias.
    run_and_compare(module, [torch.randn(2, 77, module.in_features).to(dtype)], backend, 0.006)


@each_case
def test_experts(backend, format, scheme, dtype):
    module = experts_for(backend, format, scheme)
    hidden = module.down_proj.projection().n
    if (scale := module.down_proj.input_scale) is not None:
        scale *= torch.linspace(1, 3, 6)
    for bias in module.parameters():  # small enough not to hide the products' error
        bias *= 0.2
    ids, weights = random_routing(150, 7, 2)  # 6 is out of range
    ids[ids == 3] = 0
    # Rounding the hidden activations to 16 bits first moves a few of their codes by a whole step.
    # In plain torch that costs up to 0.016 and 0.045, and not quantizing at all 0.044 and 0.15.
    bound = {"16bit": 0.008, "fp8": 0.025, "fp4": 0.07}[INPUT_SCHEMES[scheme]]
    run_and_compare(
        module.to(dtype), [torch.randn(150, hidden).to(dtype), ids, weights], backend, bound
    )


@pytest.mark.parametrize(("op", "dtype"), [("linear", BF16), ("linear", FP16), ("experts", BF16)])
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_fp4_widened_to_fp8(format, op, dtype, fp8_gpu):
    if fp8_gpu.has("fp4"):
        pytest.skip("only a GPU without FP4 tensor cores widens")
    module, routing = fp4pass.QuantLinear(random_weight(format, 384, 2880), torch.randn(384)), ()
    if op == "experts":
        module, routing = random_experts(format, 6, 2880, 256), random_routing(150, 6, 2)
    module, routing = module.to("cuda", dtype), [tensor.cuda() for tensor in routing]
    layer = module.projection() if op == "linear" else experts_block(module)
    layer = widening.rounded_layer(layer) if format == "nvfp4" else layer
    refusals.require("cublas", *module.problems(dtype), may_round_weights=True)
    fp4pass.prepack(module, allowed_backends=["cublas"], activations="fp8")
    x = torch.randn(150, 2880).to("cuda", dtype)
    expected = getattr(reference, op)(x.float(), *routing, layer, "fp8_token")
    assert relative_error(module(x, *routing), expected) < (0.006 if op == "linear" else 0.025)


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_marlin_keeps_the_scales_that_it_would_flush(dtype):
    """vLLM PR 34577, and PR 37135's overflow."""
    scale = torch.tensor([2.0**-9, 448, 0]).repeat_interleave(64)[:, None].repeat(1, 8).to(E4M3)
    weight = fp4pass.QuantWeight(torch.full((192, 64), 0x22, dtype=torch.uint8), scale, "nvfp4")
    data, scale = torch.full((128, 512), 0x77, dtype=torch.uint8), torch.full((128, 64), 448.0)
    large = fp4pass.QuantWeight(data, scale.to(E4M3), "nvfp4", 2.0**-12)
    layers = torch.nn.ModuleList(map(fp4pass.QuantLinear, (weight, large))).cuda()
    only_on("marlin", layers, dtype)
    first, second = (
        layer(torch.ones(1, layer.in_features, dtype=dtype).cuda()) for layer in layers
    )
    assert first.view(3, 64).tolist() == [[0.25] * 64, [57344] * 64, [0] * 64]
    assert (second == 672).all()


@pytest.mark.parametrize("backend", ["direct", "marlin"])
def test_cuda_graphs_follow_reloaded_weights(backend):
    """vLLM PR 48438."""
    module, second, third = (
        fp4pass.QuantLinear(random_weight("nvfp4", 256, 256)).cuda() for _ in range(3)
    )
    x = torch.randn(2, 256, dtype=BF16, device="cuda")
    compiled = torch.compile(only_on(backend, module), backend="fp4pass", mode="reduce-overhead")
    for source, assign in ((module, False), (second, False), (third, True)):
        state = {name: tensor.cuda() for name, tensor in source.state_dict().items()}
        module.load_state_dict(state, assign=assign)
        for _ in range(3):
            assert relative_error(compiled(x), source(x)) < 0.004


@pytest.mark.parametrize("backend", ["direct", "triton", "marlin"])
def test_one_packed_copy_serves_every_graph(backend):
    """SGLang PR 29797 kept the original scales after repacking."""
    gc.collect()
    before = torch.cuda.memory_allocated()
    module = random_experts("mxfp4", 64, 1024, 1024, device="cuda")
    compiled = torch.compile(only_on(backend, module), backend="fp4pass", dynamic=False)
    for tokens in (1, 64):
        x = torch.randn(tokens, 1024, dtype=BF16, device="cuda")
        compiled(x, *random_routing(tokens, 64, 2, "cuda"))
    assert 1 <= (torch.cuda.memory_allocated() - before) / (102 * 2**20) < 1.1


@pytest.mark.parametrize(
    ("backend", "format", "scheme"),
    [
        *(("direct", format, "16bit") for format in ("nvfp4", "mxfp4", "fp8_channel")),
        *((backend, "nvfp4", "16bit") for backend in ("triton", "marlin")),
        *((backend, "fp8_block", "fp8_group") for backend in ("triton", "cublas", "deepgemm")),
        ("cutlass", "nvfp4", "nvfp4"),
    ],
)
@pytest.mark.parametrize("kernels", ["built_by_threads", "built_before"])
def test_threads_and_streams(backend, format, scheme, kernels):
    """Each thread starts without a CUDA context. 100 tokens make blocks share tiles on Hopper."""
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    module = fp4pass.QuantLinear(random_weight(format, 2048, 2048, **declaring(scheme)))
    exact = only_on("reference", copy.deepcopy(module), activations="checkpoint")
    only_on(backend, module.to(device), activations="checkpoint")
    inputs = [torch.randn(tokens, 2048).to(device, BF16) for tokens in (1, 100) * 3]
    if kernels == "built_before":
        for x in inputs:
            module(x)

    def work(x):
        with torch.cuda.stream(stream := torch.cuda.Stream(device)):
            results = [module(x) for _ in range(20)]
        stream.synchronize()
        return results

    torch.cuda.synchronize(device)
    with ThreadPoolExecutor(len(inputs)) as pool:
        for x, results in zip(inputs, list(pool.map(work, inputs)), strict=True):
            assert all(torch.equal(result, module(x)) for result in results)
            assert relative_error(results[0], exact(x.float().cpu())) < 0.006


@pytest.fixture
def fp8_gpu():
    if not (arch := arch_of(torch.device("cuda"))).has("fp8"):
        pytest.skip("this GPU has no FP8 type")
    return arch


@pytest.mark.parametrize(
    "scheme", ["nvfp4", "mxfp4", "mxfp8", "fp8_tensor", "fp8_token", "fp8_group", "fp8_group_ue8m0"]
)
def test_activation_quantization_equals_its_definition(scheme, fp8_gpu):
    from fp4pass.kernels.triton import inputs

    x = (torch.randn(130, 2400) * torch.logspace(-4, 1, 130)[:, None]).bfloat16()
    x[7] = 0
    static = torch.tensor(0.01) if scheme in ("nvfp4", "fp8_tensor") else None
    args = x.cuda(), scheme, static and static.cuda()
    data, scale = (tensor.cpu() for tensor in inputs.quantize(*args)[:2])
    if scheme in FORMATS and FORMATS[scheme].block_k:
        actual = codec.dequantize(Projection(FORMATS[scheme], data, scale, static))
        tiled = inputs.quantize(*args, order="tiles").scale.cpu()
        assert torch.equal(tiled.view(torch.uint8), tile_scales(scale).view(torch.uint8))
    else:
        actual = (
            data.float() * scale.repeat_interleave(inputs.BLOCKS.get(scheme, 2400), 1)[:, :2400]
        )
    assert torch.equal(actual, codec.round_input(x.float(), scheme, static))


@pytest.mark.parametrize(
    ("format", "scheme"), [("mxfp4", "mxfp4"), ("mxfp4", "mxfp8"), ("mxfp8", "mxfp8")]
)
def test_the_block_scaled_kernel_wherever_triton_compiles_it(format, scheme, fp8_gpu):
    """Without the instruction Triton multiplies in bf16: slow, but the same kernel and result."""
    from fp4pass.kernels.triton import scaled

    weight = projection(random_weight(format, 200, 608, device="cuda"))
    x = torch.randn(150, 608, dtype=BF16, device="cuda")
    expected = codec.round_input(x.float(), scheme, None) @ codec.dequantize(weight).T
    assert relative_error(scaled.linear(x, weight, scheme, fp8_gpu), expected) < 0.004


@pytest.mark.parametrize("op", LAYERS)
def test_flashinfer_is_tuned_by_the_first_call_and_stays_right(op, tmp_path, monkeypatch):
    monkeypatch.setenv("FP4PASS_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("FP4PASS_TUNE", raising=False)
    monkeypatch.setattr(warm_up, "_ready", set())
    # Widths that no other test has, since FlashInfer remembers what it has tuned in this process.
    module = fp4pass.QuantLinear(random_weight("nvfp4", 896, 768, **declaring("nvfp4")))
    args, bound = [torch.randn(300, 768).to(BF16)], 0.006
    if op == "experts":
        module = random_experts("nvfp4", 6, 768, 896, **declaring("nvfp4"))
        args, bound = [*args, *random_routing(300, 6, 2)], 0.07
    run_and_compare(module, args, "cutlass", bound)
    assert len(list(tmp_path.glob("flashinfer-*"))) == 1
