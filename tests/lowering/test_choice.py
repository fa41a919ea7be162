"""The choice is a pure function, so every GPU's is tested here without one."""

import dataclasses
import itertools
import json

import pytest
import torch

import fp4pass
from fp4pass.lowering import emulation
from fp4pass.lowering.advice import advise, best_layout
from fp4pass.lowering.backends import BACKENDS
from fp4pass.lowering.choice import ACTIVATION_MODES, choose
from fp4pass.lowering.formats import FORMATS, INPUT_SCHEMES
from fp4pass.lowering.problem import Problem
from fp4pass.lowering.targets import ARCHS, GPUS, Target, arch_named
from fp4pass.lowering.toolchain import Toolchain
from tests.support.helpers import (
    SHARED,
    needs_shared,
    random_experts,
    random_routing,
    random_weight,
)

BF16, FP16 = torch.bfloat16, torch.float16
PROVIDERS = ("marlin", "cutlass", "deepgemm")
TORCH_2_11 = Toolchain(torch=(2, 11), triton=(3, 6), ptxas=(12, 9), nvrtc=(13, 0), driver=(13, 0))
DECLARED = {
    "nvfp4": ["nvfp4"],
    "mxfp4": ["mxfp4"],
    "mxfp8": ["mxfp8"],
    "fp8_tensor": ["fp8_tensor"],
    "fp8_channel": ["fp8_token"],
    "fp8_block": ["fp8_group", "fp8_group_ue8m0"],
}


def layer(op, format, **declared):
    x = torch.zeros(2, 256, dtype=BF16)
    if op == "linear":
        return fp4pass.QuantLinear(random_weight(format, 256, 256, **declared)), x
    activation = declared.pop("activation", "silu")
    return random_experts(format, 4, 256, 256, activation, **declared), x, *random_routing(2, 4, 2)


def explained(layer, target, **options):
    """With every provider present."""
    report = fp4pass.explain(*layer, target=target, assume_installed=True, **options)
    (entry,) = report.to_dict()["layers"]
    return [(c["backend"], c["activations"]) for c in entry["choices"]], entry["rejected"], report


@pytest.mark.parametrize("op", ["linear", "experts"])
def test_nvfp4_on_hopper_never_reaches_cutlass_fp4(op):
    """TensorRT-LLM issue 20969: a dense model had no weight-only default, and died in warm-up."""
    nvfp4 = layer(op, "nvfp4", input_scale=0.01)
    steps, rejected, _ = explained(nvfp4, "h200")
    assert steps == [("direct", "16bit")]
    assert rejected["cutlass"] == "sm90 has no FP4 tensor cores"
    steps, _, _ = explained(nvfp4, "h200", allowed_backends=["cutlass", "marlin"])
    assert steps == [("marlin", "16bit")]


@pytest.mark.parametrize("op", ["linear", "experts"])
def test_thor_gets_triton_for_block_fp8_and_cutlass_for_nvfp4(op):
    """SGLang issue 41764: FP8 went to DeepGEMM and NVFP4 to an SM100-only path."""
    steps, rejected, _ = explained(layer(op, "fp8_block", input_scheme="fp8_group"), "thor")
    assert steps[-1] == ("triton", "fp8")
    assert rejected["deepgemm"] == "DeepGEMM has no kernels for sm110"
    steps, _, _ = explained(layer(op, "nvfp4", input_scale=0.01), "thor")
    assert (steps[0], steps[-1]) == (("direct", "16bit"), ("cutlass", "fp4"))


@pytest.mark.parametrize("target", ["sm120", "sm121"])
def test_workstation_blackwell_gets_native_fp4(target, caplog):
    """A vLLM feature request: "Blackwell" meant SM100, and MXFP4 was taken for NVFP4."""
    for op in ("linear", "experts"):
        steps, _, _ = explained(layer(op, "nvfp4", input_scale=0.01), target)
        assert (steps[0], steps[-1]) == (("direct", "16bit"), ("cutlass", "fp4"))
    gpt_oss = layer("experts", "mxfp4", activation="swiglu_oss", bias=True)
    steps, _, report = explained(gpt_oss, target)
    assert {activations for _, activations in steps} == {"16bit"}
    (hint,) = report.to_dict()["hints"]
    assert "activations='fp8'" in hint and "cutlass" in hint
    assert "FP4 tensor cores" not in str(report)
    assert not [record for record in caplog.records if record.name == "fp4pass"]
    steps, _, _ = explained(gpt_oss, target, activations="fp8")
    assert (steps[0], steps[-1]) == (("direct", "16bit"), ("cutlass", "fp8"))


@pytest.mark.parametrize("target", ["sm75", "sm80", "sm86", "sm89"])
def test_each_layer_of_a_mixed_model_is_routed_on_its_own(target):
    """vLLM issue 55008: the FP8 layers of an NVFP4 checkpoint went to FP8 kernels on an A100."""
    layers = (layer("linear", format, input_scale=0.01)[0] for format in ("fp8_tensor", "nvfp4"))
    model, x = torch.nn.Sequential(*layers), torch.zeros(4, 256, dtype=FP16)
    report = fp4pass.explain(model, x, target=target, assume_installed=True).to_dict()
    fp8, fp4 = (
        {choice["activations"] for choice in entry["choices"]} for entry in report["layers"]
    )
    assert (fp8, fp4) == ({"16bit", "fp8"} if target == "sm89" else {"16bit"}, {"16bit"})


def problem(op, format, scheme="16bit", dtype=BF16, n=512, k=512):
    routing = {"num_experts": 8, "top_k": 2, "activation": "silu", "gated": True}
    return Problem(
        *(op, FORMATS[format], n, k, dtype, scheme),
        static_input=scheme in ("nvfp4", "fp8_tensor"),
        global_scale="tensor" if format == "nvfp4" else "",
        **(routing if op == "experts" else {}),
    )


@pytest.mark.parametrize(("op", "start"), [("linear", 1024), ("experts", 4096)])
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_fp4_is_widened_for_prefill_only_if_fp8_is_asked_for(format, op, start):
    def steps(declared, mode, allowed=None):
        choice = choose(problem(op, format, declared), Target(arch_named("sm90")), mode, allowed)
        return [(step.min_tokens, step.backend, step.scheme) for step in choice.steps]

    assert steps("16bit", "fp8") == [(1, "direct", "16bit"), (start, "cublas", "fp8_token")]
    assert steps("16bit", "fp8", ("direct", "cublas")) == [(1, "direct", "16bit")]
    assert steps(format, "fp8") == steps("16bit", "fp8")
    assert steps(format, "auto") == [(1, "direct", "16bit")]
    assert steps("fp8_token", "checkpoint") == [(1, "direct", "as_fp8_token")]


@pytest.mark.parametrize("op", ["linear", "experts"])
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_the_report_says_where_weights_are_rounded(format, op):
    def says_so(target, **options):
        *_, report = explained(layer(op, format), target, **options)
        return any("rounds the weights" in hint for hint in report.to_dict()["hints"])

    assert says_so("sm90", activations="fp8") == (format == "nvfp4")
    assert not says_so("sm90") and not says_so("sm90", activations="fp8", batch_invariant=True)
    assert not says_so("sm80", activations="fp8") and not says_so("sm120", activations="fp8")


@pytest.mark.parametrize("target", ["sm89", "sm90"])
def test_nvfp4_is_rounded_for_few_tokens_only_if_no_other_backend_is_allowed(target):
    def steps(*allowed):
        choice = choose(problem("linear", "nvfp4"), Target(ARCHS[target]), "fp8", allowed)
        return [(step.min_tokens, step.backend) for step in choice.steps]

    assert steps("cublas", "direct") == [(1, "direct"), (1024, "cublas")]
    assert steps("cublas", "triton") == [(1, "triton"), (1024, "cublas")]
    assert steps("cublas") == [(1, "cublas")]


def without(tools, missing):
    return dataclasses.replace(tools, faults=tuple((name, "is missing") for name in missing))


@pytest.mark.parametrize("op", ["linear", "experts"])
@pytest.mark.parametrize("missing", [PROVIDERS, ()])
@pytest.mark.parametrize(
    ("target", "format", "scheme"),
    [
        ("sm86", "nvfp4", "nvfp4"),
        ("sm89", "nvfp4", "nvfp4"),
        ("sm80", "fp8_block", "fp8_group"),
        ("sm120", "mxfp4", "16bit"),
    ],
)
def test_direct_takes_prompts_where_no_narrower_product_does(target, format, scheme, missing, op):
    asked = problem(op, format, scheme, n=2880, k=2880)
    where = Target(ARCHS[target], without(Toolchain(), missing))
    assert best_layout(asked, where, "auto", None) == asked.layout
    (step,) = choose(asked, where).steps
    assert (step.backend, step.kernels[-1][1]) == ("direct", "tiled")


def test_experts_for_many_tokens_need_triton_to_sort_them():
    tools = without(TORCH_2_11, PROVIDERS)
    (step,) = choose(problem("experts", "nvfp4"), Target(ARCHS["sm110"], tools)).steps
    assert (step.backend, step.kernels) == ("direct", ((1, "stream"),))


def every_step():
    """Over targets, toolchains, sets of providers, ops, formats, schemes, dtypes and options."""
    subsets = [c for size in range(4) for c in itertools.combinations(PROVIDERS, size)]
    tools = [without(base, missing) for base in (Toolchain(), TORCH_2_11) for missing in subsets]
    kinds = [(f, scheme) for f, schemes in DECLARED.items() for scheme in ("16bit", *schemes)]
    for arch, toolchain, op, (format, scheme), dtype, mode in itertools.product(
        (*GPUS, arch_named("sm130")),
        tools,
        ("linear", "experts"),
        kinds,
        (BF16, FP16),
        ACTIVATION_MODES,
    ):
        if dtype == BF16 and not arch.has("bf16"):
            continue
        target, asked = Target(arch, toolchain), problem(op, format, scheme, dtype)
        for layout in {asked.layout, best_layout(asked, target, mode, None)}:
            steps = choose(dataclasses.replace(asked, layout=layout), target, mode).steps
            assert steps[0].min_tokens == 1
            yield from ((target, asked, mode, step) for step in steps)
        choose.cache_clear()


@pytest.fixture(scope="module")
def steps():
    return set(every_step())


def test_every_gpu_always_gets_a_packed_kernel_of_the_precision_asked_for(steps):
    bits = {"16bit": 16, "fp8": 8, "fp4": 4}
    for target, asked, mode, step in steps:
        case = f"{target.arch.name} {asked} {mode}: {step}"
        assert step.backend != "reference" and not target.toolchain.fault(step.backend), case
        declared = bits[INPUT_SCHEMES[asked.input_scheme]]
        least = {"16bit": 16, "fp8": min(8, declared)}.get(mode, declared)
        assert bits[step.precision] >= least, case
        assert mode != "checkpoint" or emulation.scheme_of(step.scheme) == asked.input_scheme, case
        if not emulation.is_weight_only(step.scheme):
            widened = (asked.format.bits, step.scheme, mode) == (4, "fp8_token", "fp8")
            needs = "fp8" if widened or asked.format.scale_dtype == torch.float32 else "fp4"
            assert target.arch.has(needs), case
        assert step.evidence != "executed" or target.arch.name == "sm90", case
    assert {step.backend for *_, step in steps} == {"direct", "triton", "cublas", *PROVIDERS}


@needs_shared
def test_no_choice_is_one_that_the_support_matrix_forbids(steps):
    entries = json.loads((SHARED / "facts/support-matrix.json").read_text())
    matrix = {(e["provider"], e["op"], e["format"], e["activations"]): e for e in entries}
    names = {
        "marlin": "marlin",
        "cutlass": "flashinfer_cutlass",
        "deepgemm": "deepgemm",
        "cublas": "torch",
    }
    for target, asked, _, step in steps:
        native = not emulation.is_weight_only(step.scheme)
        kind = asked.format.name, f"w{asked.format.bits}a{step.precision[-1] if native else 16}"
        if (asked.format.bits, step.scheme) == (4, "fp8_token"):  # widened first
            kind = "fp8_channel", "w8a8"
        sm, op = int(target.arch.name[2:]), "moe" if asked.op == "experts" else "linear"
        if step.backend in names:
            assert sm in matrix[(names[step.backend], op, *kind)]["archs"], (sm, asked, step)
        elif (
            native
            and asked.format.scale_dtype != torch.float32
            and target.toolchain.triton == (3, 6)
        ):
            assert sm in matrix[("triton_3.6", "dot_scaled", *kind)]["native_archs"], (
                sm,
                asked,
                step,
            )


def test_turing_gets_marlin_once_its_weights_are_packed():
    asked, target = problem("linear", "nvfp4", dtype=FP16), Target(ARCHS["sm75"])
    choice = advise(asked, target, "auto", None)
    assert [step.backend for step in choice.steps] == ["triton"]
    assert "prepack" in choice.hints[0]
    packed = dataclasses.replace(asked, layout=best_layout(asked, target, "auto", None))
    assert [step.backend for step in choose(packed, target).steps] == ["marlin"]


@pytest.mark.parametrize("op", ["linear", "experts"])
@pytest.mark.parametrize("format", ["fp8_tensor", "fp8_channel", "fp8_block"])
def test_turing_sums_fp8_in_float16_only_if_marlin_is_named(op, format):
    asked, target = problem(op, format, dtype=FP16), Target(ARCHS["sm75"])
    assert best_layout(asked, target, "auto", None) == "checkpoint"
    choice = advise(asked, target, "auto", None)
    assert [step.backend for step in choice.steps] == ["triton"] and not choice.hints
    assert "in float16" in dict(choice.rejected)["marlin"]
    assert best_layout(asked, target, "auto", ("marlin",)) == "marlin"


@pytest.mark.parametrize(
    ("format", "scheme", "global_scale", "is_row_wise"),
    [
        ("fp8_channel", "fp8_token", "", True),
        ("fp8_channel", "fp8_tensor", "", True),
        ("fp8_tensor", "fp8_token", "", True),
        ("fp8_tensor", "fp8_tensor", "row", True),
        ("mxfp4", "16bit", "", True),
        ("nvfp4", "nvfp4", "tensor", True),
        ("fp8_tensor", "fp8_tensor", "", False),
    ],
)
def test_ada_avoids_the_row_wise_kernel_of_torch_2_11(format, scheme, global_scale, is_row_wise):
    """pytorch issue 177651."""
    asked = dataclasses.replace(problem("linear", format, scheme), global_scale=global_scale)

    def for_prompts(arch, tools):
        return choose(asked, Target(ARCHS[arch], tools), "fp8").at(4096).backend

    instead = "triton" if format.startswith("fp8") else "direct"
    assert for_prompts("sm89", TORCH_2_11) == (instead if is_row_wise else "cublas")
    assert for_prompts("sm89", dataclasses.replace(TORCH_2_11, torch=(2, 12))) == "cublas"
    assert for_prompts("sm90", TORCH_2_11) == "cublas"


@pytest.mark.parametrize(
    ("backend", "target", "tools", "asked", "reason"),
    [
        ("marlin", "sm90", TORCH_2_11, problem("experts", "nvfp4"), "driver for CUDA 13.2"),
        ("marlin", "sm80", Toolchain(), problem("linear", "mxfp4", dtype=FP16), "only with bfloat16"),
        ("triton", "sm110", TORCH_2_11, problem("linear", "nvfp4"), "TRITON_PTXAS_BLACKWELL_PATH"),
        ("direct", "sm110", Toolchain(nvrtc=(12, 8)), problem("linear", "nvfp4"), "CUDA 13.0 or later"),
        ("direct", "sm75", Toolchain(), problem("linear", "nvfp4"), "use float16"),
        ("deepgemm", "sm100", Toolchain(), problem("linear", "fp8_block", "fp8_group"), "powers of two"),
        ("deepgemm", "sm90", Toolchain(), problem("linear", "fp8_block", "fp8_group", k=2880), "K=2880 is not a multiple of 128"),
        ("deepgemm", "sm120", Toolchain(deepgemm_has_sm120=False), problem("linear", "fp8_block", "fp8_group_ue8m0"), "no kernels for sm120"),
        ("cutlass", "sm120", Toolchain(flashinfer_nvcc=(12, 4)), problem("linear", "nvfp4", "nvfp4"), "needs nvcc 12.8 for sm120, but has 12.4"),
        ("cutlass", "sm121", Toolchain(flashinfer_nvcc=(12, 8)), problem("experts", "nvfp4", "nvfp4"), "needs nvcc 12.9 for sm121"),
        ("cutlass", "sm100", Toolchain(), problem("linear", "nvfp4"), "checkpoint that declares 16bit"),
        ("cublas", "sm80", Toolchain(), problem("linear", "fp8_tensor", "fp8_tensor"), "no FP8 tensor cores"),
    ],
)  # fmt: skip
def test_a_forced_backend_that_cannot_run_is_an_error_with_the_reason(
    backend, target, tools, asked, reason
):
    with pytest.raises(fp4pass.Error, match=reason):
        choose(asked, Target(ARCHS[target], tools), "auto", (backend,))


@pytest.mark.parametrize("op", ["linear", "experts"])
def test_a_new_format_is_refused_by_every_backend_that_does_not_list_it(op):
    format = dataclasses.replace(FORMATS["fp8_block"], name="fp8_64", block_n=64, block_k=64)
    known = layer(op, "fp8_block")[0].problems(BF16)[0]
    problem = dataclasses.replace(known, format=format)
    for arch in GPUS:
        for name, backend in BACKENDS.items():
            answer = backend.offers(problem, Target.of(arch, True))
            assert name == "reference" or answer.startswith("takes only "), (name, arch.name)


def test_allowed_backends_is_an_order_of_preference():
    def backends(*allowed):
        asked = problem("linear", "nvfp4", k=528)  # which direct takes only for few tokens
        steps = choose(asked, Target(ARCHS["sm80"]), "auto", allowed).steps
        return [(step.min_tokens, step.backend) for step in steps]

    assert backends("direct", "triton") == [(1, "direct"), (17, "triton")]
    assert backends("triton", "direct") == [(1, "triton")]
    assert backends("direct") == [(1, "direct")]
    assert backends("marlin", "triton") == [(1, "marlin")]


def test_a_missing_provider_is_a_hint():
    target = Target(ARCHS["sm90"], without(Toolchain(), ["deepgemm"]))
    choice = advise(problem("linear", "fp8_block", "fp8_group"), target, "auto", None)
    assert choice.hints == ("deepgemm could be faster for fp8_block linear layers, but is missing",)


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("sm90", ["sm_90", "SM90", "9.0", "sm90a", "90", "H100", "NVIDIA H200", "compute_90"]),
        ("sm110", ["sm101", "thor", "Jetson Thor", "11.0"]),
        ("sm120", ["RTX 5090", "rtx-pro-6000", "sm_120f", "12.0"]),
        ("sm89", ["GeForce RTX 4090", "L40S"]),
        ("sm130", ["sm130"]),
    ],
)
def test_target_names(name, spellings):
    assert {arch_named(text).name for text in spellings} == {name}


@pytest.mark.parametrize("text", ["blackwell", "", "sm9", "gfx942"])
def test_an_unclear_target_is_an_error(text):
    with pytest.raises(fp4pass.Error, match="unknown target"):
        arch_named(text)
