"""vLLM's own models and loaders with the plugin, on the CPU, against a float32 twin's logits."""

import logging
import re
import sys
from unittest import mock

import pytest
import torch

import fp4pass
import fp4pass_vllm
from fp4pass.lowering.targets import ARCHS, Target
from tests.support import checkpoints, ranks, vllm_on_cpu
from tests.support.checkpoints import IDS, LAYOUTS, edit_config, edit_tensors, packed_layers
from tests.support.helpers import SHARED, needs_shared, relative_error
from tests.support.vllm_engine import needs_vllm, produced

pytestmark = needs_vllm

EXACT = 1e-5
TENSOR_PARALLEL = {"tensor_parallel_size": 2}
EXPERT_PARALLEL = {**TENSOR_PARALLEL, "enable_expert_parallel": True}
BLOCKS = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 128}  # that two ranks can cut
PRODUCED = sorted(path.parent.name for path in SHARED.glob("checkpoints/*/config.json"))
TOO_NARROW = "finegrained_fp8_qwen3_5_moe"  # its delta rule's keys take half a scale block


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with ranks.started(2, tmp_path_factory.mktemp("ranks")) as started:
        yield started


def _logits(_, folder, ids, arguments):
    with vllm_on_cpu.loaded(folder, **arguments) as model:
        assert packed_layers(model)
        return vllm_on_cpu.logits(model, ids).numpy()


def logits(pair, folder, ids=IDS, **arguments):
    return torch.from_numpy(pair.run(_logits, folder, ids, arguments)[0])


def _layers(_, folder, arguments):
    with vllm_on_cpu.loaded(folder, **arguments) as model:
        return {
            name.removesuffix(".packed"): {k: tuple(t.shape) for k, t in layer.named_buffers()}
            for name, layer in packed_layers(model).items()
        }


def options(**given):
    return {"additional_config": {"fp4pass": given}}


@needs_shared
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *((name, {}) for name in PRODUCED if name != TOO_NARROW),
        ("modelopt_nvfp4_llama", TENSOR_PARALLEL),
        ("ct_fp8_dynamic_qwen3_moe", TENSOR_PARALLEL),
        ("ct_nvfp4_qwen3_moe", TENSOR_PARALLEL),
        ("modelopt_mixed_w4a16_qwen3_5_moe", TENSOR_PARALLEL),
        ("gpt_oss_mxfp4", TENSOR_PARALLEL),
        ("modelopt_nvfp4_qwen3_moe", EXPERT_PARALLEL),
        ("gpt_oss_mxfp4", EXPERT_PARALLEL),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else value,
)
def test_real_producers(pair, tmp_path, name, arguments):
    expected = produced(name, tmp_path)
    actual = logits(pair, tmp_path, expected["input_ids"], **arguments)
    assert relative_error(actual, expected["logits_weight_only"]) < EXACT


@needs_shared
@pytest.mark.parametrize(
    "name", ["modelopt_nvfp4_qwen3_moe", "ct_nvfp4_qwen3_moe", "modelopt_fp8_qwen3"]
)
def test_the_checkpoints_input_scales_reach_the_op(pair, tmp_path, name):
    expected = produced(name, tmp_path)
    actual = logits(pair, tmp_path, expected["input_ids"], **options(activations="checkpoint"))
    rounded = expected["logits_with_activation_quant"]
    # The median token, as one value that rounds the other way moves some.
    assert ((actual - rounded).norm(dim=-1) / rounded.norm(dim=-1)).median() < EXACT


@pytest.mark.parametrize(
    ("layout", "family", "sizes", "arguments"),
    [
        # With biases, and one KV head that both ranks hold.
        ("modelopt_nvfp4", "llama", {}, TENSOR_PARALLEL),
        ("ct_nvfp4", "llama", {}, TENSOR_PARALLEL),
        ("modelopt_fp8", "llama", {}, TENSOR_PARALLEL),
        ("modelopt_mxfp8", "qwen3", {"intermediate_size": 128}, TENSOR_PARALLEL),
        ("modelopt_nvfp4", "qwen3", {"tie_word_embeddings": True}, {}),
        ("modelopt_nvfp4", "phi3", {}, TENSOR_PARALLEL),  # merged on disk
        ("modelopt_fp8_block", "qwen3", BLOCKS, TENSOR_PARALLEL),
        ("fine_ue8m0", "mixtral", BLOCKS, TENSOR_PARALLEL),
        ("fine_block", "mixtral", {"head_dim": 128}, EXPERT_PARALLEL),  # with partial blocks
        ("fine_static", "mixtral", {}, TENSOR_PARALLEL),
        ("modelopt_nvfp4", "nemotron_h", {}, TENSOR_PARALLEL),  # whose experts have no gate
        # Its experts are three scale blocks wide, so one rank pads.
        ("stacked_mxfp4", "gpt_oss", {"num_key_value_heads": 2}, TENSOR_PARALLEL),
    ],
)
def test_parts_with_scales_of_their_own(pair, tmp_path, layout, family, sizes, arguments):
    expected = checkpoints.write(tmp_path, layout, family, **sizes)
    assert relative_error(logits(pair, tmp_path, **arguments), expected) < EXACT


@needs_shared
def test_a_rank_holds_its_part_and_scales_that_agree_stay_one(pair, tmp_path):
    produced("modelopt_nvfp4_qwen3_moe", tmp_path)
    for arguments, shape in ((TENSOR_PARALLEL, (8, 64, 64)), (EXPERT_PARALLEL, (4, 128, 64))):
        for layers in pair.run(_layers, tmp_path, arguments):
            merged = layers["model.layers.0.self_attn.qkv_proj"]
            assert (merged["weight"], merged["weight_scale_2"]) == ((128, 64), ())
            assert layers["model.layers.0.mlp.experts.routed_experts"]["up_proj.weight"] == shape


def _input_scales(_, folder):
    with vllm_on_cpu.loaded(folder) as model:
        layer = model.model.layers[0]
        experts = layer.block_sparse_moe.experts.routed_experts.packed
        holders = layer.self_attn.qkv_proj.packed, experts.gate_proj, experts.up_proj
        return [(holder.input_scale / checkpoints.INPUT_SCALE).tolist() for holder in holders]


def test_merged_parts_share_the_largest_input_scale_and_experts_keep_theirs(pair, tmp_path):
    def scale(tensors):
        tensors["model.layers.0.self_attn.k_proj.input_scale"] *= 2
        tensors["model.layers.0.block_sparse_moe.experts.1.w3.input_scale"] *= 4

    checkpoints.write(tmp_path, family="mixtral")
    edit_tensors(tmp_path, scale)
    assert pair.run(_input_scales, tmp_path)[0] == [2, [1, 1, 1, 1], [1, 4, 1, 1]]


def _planned_for(_, folder, arch):
    vllm_on_cpu.start()
    from vllm.config import get_current_vllm_config

    with mock.patch("fp4pass.serving.plan.Target") as target:
        target.of.return_value = Target(ARCHS[arch])
        with vllm_on_cpu.loaded(folder, dtype="bfloat16") as model:
            layouts = {layer.layout for layer in packed_layers(model).values()}
            key = str(get_current_vllm_config().compile_factors()["additional"])
            return layouts, key, vllm_on_cpu.logits(model, IDS).float().numpy()


def test_weights_take_the_gpus_layout_which_is_in_the_key_of_compiled_graphs(pair, tmp_path):
    expected = checkpoints.write(tmp_path, "ct_mxfp4", "mixtral", **BLOCKS)
    layouts, key, actual = pair.run(_planned_for, tmp_path, "sm100")[0]
    assert layouts == {"tiled", "cutlass"} and all(f"/{layout}" in key for layout in layouts)
    assert relative_error(torch.from_numpy(actual), expected) < 0.03


def _compiled(_, folder):
    graphs = []

    def keep(module, inputs):
        graphs.append([str(node.target) for node in module.graph.nodes])
        return module.forward

    with vllm_on_cpu.loaded(folder) as model:
        block = model.model.layers[0].mlp
        compiled = torch.compile(block, backend=keep, fullgraph=True, dynamic=True)
        assert all(torch.equal(compiled(x), block(x)) for x in torch.randn(43, 160).split(40))
    return graphs


def test_a_layer_traces_to_the_canonical_op_for_any_number_of_tokens(pair, tmp_path):
    checkpoints.write(tmp_path, family="qwen3")
    (graph,) = pair.run(_compiled, tmp_path)[0]
    assert graph.count("fp4pass.linear.default") == 2


def _logged(_, folder):
    vllm_on_cpu.start()
    with (
        mock.patch.object(logging.getLogger("vllm.fp4pass"), "handle") as handle,
        vllm_on_cpu.loaded(folder, **TENSOR_PARALLEL),
    ):
        return [call.args[0].getMessage() for call in handle.call_args_list]


def test_the_plan_is_logged_once(pair, tmp_path):
    checkpoints.write(tmp_path, "modelopt_fp8", "qwen3", num_hidden_layers=3)
    (plan,), others = pair.run(_logged, tmp_path)
    assert not others
    assert plan.startswith("fp4pass: 12 quantized layers on cpu")
    assert "layers.*.self_attn.o_proj (x3)" in plan and re.search("lm_head +not quantized", plan)


def test_dummy_weights_load(pair, tmp_path):
    checkpoints.write(tmp_path, family="mixtral")
    assert logits(pair, tmp_path, load_format="dummy").isfinite().all()


def _reloaded(_, folder):
    with vllm_on_cpu.loaded(folder) as model:
        layer = model.model.layers[0].mlp.down_proj
        layer.quant_method.process_weights_after_loading(layer)


def test_weights_cannot_be_reloaded(pair, tmp_path):
    checkpoints.write(tmp_path, family="qwen3")
    with pytest.raises(fp4pass.Error, match="down_proj is packed already"):
        pair.run(_reloaded, tmp_path)


def _refusal(_, folder, arguments):
    """As text, since vLLM's configs wrap an error in one that cannot be pickled."""
    with (
        pytest.raises((ValueError, fp4pass.Error)) as caught,
        vllm_on_cpu.loaded(folder, **arguments),
    ):
        pass
    return str(caught.value)


def declaring(**settings):
    return lambda config: config["quantization_config"].update(settings)


@pytest.mark.parametrize(
    ("layout", "family", "edit", "arguments", "message"),
    [
        ("modelopt_nvfp4", "qwen3", None, options(allowed_backends="triton"), "qkv_proj: no allowed backend runs this nvfp4 linear on cpu (triton: needs a GPU)"),
        ("stacked_mxfp4", "gpt_oss", None, options(allowed_backends="direct"), "experts: no allowed backend"),
        ("modelopt_nvfp4", "qwen3", None, options(fuse=True), "unknown option 'fuse'"),
        ("modelopt_nvfp4", "qwen3", None, options(fusions="rope"), "unknown fusion 'rope'"),
        ("modelopt_nvfp4", "qwen3", None, {"cpu_offload_gb": 1}, "cannot offload"),
        ("modelopt_nvfp4", "qwen3", declaring(ignore=["*k_proj"]), {}, "q_proj is nvfp4 with nvfp4 input, k_proj is not quantized"),
        ("modelopt_nvfp4", "qwen3", declaring(quant_algo="NVFP4_AWQ"), {}, "reads no NVFP4_AWQ"),
        ("modelopt_nvfp4", "qwen3", declaring(quant_algo="INT4_AWQ"), {}, "'INT4_AWQ' is not supported"),
        ("modelopt_nvfp4", "qwen3", declaring(quant_method="fbgemm_fp8"), {}, "but not fbgemm"),
        ("modelopt_nvfp4", "qwen3", lambda config: config.pop("quantization_config"), {}, "has no quantization_config"),
        ("modelopt_nvfp4", "gpt_oss", None, {}, "gpt-oss's activation from a modelopt checkpoint"),
        ("modelopt_nvfp4", "mixtral", None, {"enable_lora": True}, "experts with --enable-lora"),
        ("fine_block", "qwen3", None, {}, "qkv_proj: vLLM cuts or merges this layer at N=64"),
        ("ct_mxfp4", "mixtral", None, TENSOR_PARALLEL, "at K=48, which is inside a mxfp4 scale block of 32"),
    ],
)  # fmt: skip
def test_refused_before_the_weights_load(pair, tmp_path, layout, family, edit, arguments, message):
    checkpoints.tiny_model(family).save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    checkpoints.declare(tmp_path, LAYOUTS[layout][2])
    if edit:
        edit_config(tmp_path, edit)
    assert message in pair.run(_refusal, tmp_path, arguments)[0]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("self_attn.k_proj.weight_scale_2", None, "qkv_proj: weight_scale_2 is missing"),
        ("self_attn.o_proj.input_scale", None, "o_proj: input_scale is missing"),
        ("block_sparse_moe.experts.2.w3.weight_scale", None, "experts: weight_scale is missing"),
        ("self_attn.o_proj.weight", torch.Tensor.bfloat16, "torch.uint8, but it is torch.bfloat16"),
    ],
)
def test_a_damaged_checkpoint(pair, tmp_path, name, change, message):
    def damage(tensors):
        tensor = tensors.pop(key := f"model.layers.0.{name}")
        tensors.update({key: change(tensor)} if change else {})

    checkpoints.write(tmp_path, family="mixtral")
    edit_tensors(tmp_path, damage)
    assert message in pair.run(_refusal, tmp_path, {})[0]


def _unasked(_, folder):
    vllm_on_cpu.start()
    with pytest.MonkeyPatch.context() as patch:
        for name in {"fp4pass.serving", *(n for n in sys.modules if n.split(".")[0] == "fp4pass")}:
            patch.setitem(sys.modules, name, None)  # so that importing it raises
        fp4pass_vllm.register()
        return vllm_on_cpu.engine_config(folder, quantization=None).quant_config.get_name()


def test_unless_it_is_asked_for_vllm_chooses_as_ever_and_imports_none_of_it(pair, tmp_path):
    checkpoints.write(tmp_path, "ct_fp8", "qwen3")
    assert pair.run(_unasked, tmp_path) == ["compressed-tensors"] * 2
