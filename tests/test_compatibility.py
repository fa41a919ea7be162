"""What programs are written against, and what users have stored. These may only grow."""

import inspect

import pytest
import torch
import typer
from expecttest import assert_expected_inline

import fp4pass
from fp4pass import samples
from fp4pass.cli import app

pytestmark = pytest.mark.quick


def signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", "cls")]
    return f"{name}{inspect.Signature(bare)}"


def test_the_functions_and_classes():
    public = {name: getattr(fp4pass, name) for name in fp4pass.__all__ if name != "Error"}
    public["Decoder.generate"] = fp4pass.Decoder.generate
    public["Decoder.generate_batch"] = fp4pass.Decoder.generate_batch
    del public["Report"]  # which only fp4pass makes
    assert_expected_inline(
        "\n".join(signature(*item) for item in public.items()),
        """\
Decoder(model, max_length, *, max_batch=1, compile=True, **options)
QuantExperts(gate, up, down, activation='silu', *, gate_bias=None, up_bias=None, down_bias=None)
QuantLinear(w, bias=None)
QuantWeight(data, scale, format, global_scale=None, input_scale=None, *, input_scheme=None)
explain(model, *example_args, kwargs=None, **options)
export_tensorrt(model, example_args, path, target='sm120', dynamic_shapes=None, *, activations=None, max_batch=None, max_tokens=None, max_cache=None, progress=None, static_cache=False)
generate(model, input_ids, logits_processor, stopping_criteria, generation_config, **model_kwargs)
load(source, device=None, dtype=None, *, revision=None, device_mesh=None, device_map=None, max_memory=None, model_class=None, token=None, cache_dir=None, subfolder='', local_files_only=False, force_download=False, **options)
load_into(module, safetensors_file, *, device=None, dtype=None, byte_order=None, prefix=None, **options)
load_tensorrt(path, device=None)
lower(graph_module, example_inputs, **options)
prepack(model, **options)
quantize(model, format, ignore=(), *, rounding='nearest')
register()
rewrite(program, **options)
Decoder.generate(prompt, max_new_tokens, *, temperature=0.0, top_k=None, top_p=None, stop_tokens=None, min_p=None, repetition_penalty=1.0, seed=None)
Decoder.generate_batch(prompts, max_new_tokens, *, temperature=0.0, top_k=None, top_p=None, stop_tokens=None, min_p=None, repetition_penalty=1.0, seed=None)""",
    )


def test_the_commands():
    lines = [
        " ".join([name, *(flag for p in command.params for flag in (*p.opts, *p.secondary_opts))])
        for name, command in typer.main.get_command(app).commands.items()
    ]
    assert_expected_inline(
        "\n".join(lines),
        """\
run model --prompt --quantize --max-new-tokens --compile --no-compile --device-map --activations --allowed-backends --decoder --fusions --chat
plan model --target --allowed-backends --activations --assume-installed --world-size --quantize --json
doctor --json
bench --format --tokens --json --activations
export model --output -o --target --max-batch --max-tokens --max-cache --dtype --activations --static-cache
quantize model --format --output -o --rounding --ignore --revision --max-shard-size""",
    )


def test_the_schemas_in_exported_programs():
    names = ["linear", "experts", "lowered_linear", "lowered_experts"]
    names += ["fused_linear", "fp8_linear", "attention"]
    schemas = (str(getattr(torch.ops.fp4pass, name).default._schema) for name in names)
    assert_expected_inline(
        "\n".join(schemas),
        """\
fp4pass::linear(Tensor x, Tensor data, Tensor scale, Tensor? global_scale, Tensor? input_scale, Tensor? bias, str format, str input_scheme, str preferences) -> Tensor
fp4pass::experts(Tensor x, Tensor topk_ids, Tensor topk_weights, Tensor? gate_data, Tensor? gate_scale, Tensor? gate_global_scale, Tensor? gate_input_scale, Tensor? gate_bias, Tensor? up_data, Tensor? up_scale, Tensor? up_global_scale, Tensor? up_input_scale, Tensor? up_bias, Tensor down_data, Tensor down_scale, Tensor? down_global_scale, Tensor? down_input_scale, Tensor? down_bias, str activation, str format, str input_scheme, str preferences) -> Tensor
fp4pass::lowered_linear(Tensor x, Tensor data, Tensor scale, Tensor? global_scale, Tensor? input_scale, Tensor? bias, str format, str target, str plan) -> Tensor
fp4pass::lowered_experts(Tensor x, Tensor topk_ids, Tensor topk_weights, Tensor? gate_data, Tensor? gate_scale, Tensor? gate_global_scale, Tensor? gate_input_scale, Tensor? gate_bias, Tensor? up_data, Tensor? up_scale, Tensor? up_global_scale, Tensor? up_input_scale, Tensor? up_bias, Tensor down_data, Tensor down_scale, Tensor? down_global_scale, Tensor? down_input_scale, Tensor? down_bias, str activation, str format, str target, str plan) -> Tensor
fp4pass::fused_linear(Tensor x, Tensor[] data, Tensor[] scale, Tensor?[] global_scale, Tensor?[] bias, str format, Tensor? norm_weight, float norm_eps, float norm_offset, str activation, Tensor? residual, str target, str backend) -> Tensor[]
fp4pass::fp8_linear(Tensor x, Tensor x_scale, Tensor data, Tensor scale, Tensor? global_scale, Tensor? bias, str format, str scheme, ScalarType dtype, str target, str backend) -> Tensor
fp4pass::attention(Tensor query, Tensor keys, Tensor values, Tensor? mask, float scale, str target, str backend="triton") -> Tensor""",
    )


def test_the_state_of_each_format():
    formats = ("nvfp4", "mxfp4", "mxfp8", "fp8_tensor", "fp8_channel", "fp8_block")
    layers = {f: fp4pass.QuantLinear(samples.random_weight(f, 256, 128)) for f in formats}
    layers["experts"] = samples.random_experts("nvfp4", 2, 64, 32)
    state = torch.nn.ModuleDict(layers).state_dict()
    lines = (f"{name} {tensor.dtype} {list(tensor.shape)}" for name, tensor in state.items())
    assert_expected_inline(
        "\n".join(lines),
        """\
nvfp4.weight torch.uint8 [256, 64]
nvfp4.weight_scale torch.float8_e4m3fn [256, 8]
nvfp4.weight_scale_2 torch.float32 []
mxfp4.weight torch.uint8 [256, 64]
mxfp4.weight_scale torch.uint8 [256, 4]
mxfp8.weight torch.float8_e4m3fn [256, 128]
mxfp8.weight_scale torch.uint8 [256, 4]
fp8_tensor.weight torch.float8_e4m3fn [256, 128]
fp8_tensor.weight_scale torch.float32 []
fp8_channel.weight torch.float8_e4m3fn [256, 128]
fp8_channel.weight_scale torch.float32 [256]
fp8_block.weight torch.float8_e4m3fn [256, 128]
fp8_block.weight_scale torch.float32 [2, 1]
experts.gate_proj.weight torch.uint8 [2, 32, 32]
experts.gate_proj.weight_scale torch.float8_e4m3fn [2, 32, 4]
experts.gate_proj.weight_scale_2 torch.float32 [2]
experts.up_proj.weight torch.uint8 [2, 32, 32]
experts.up_proj.weight_scale torch.float8_e4m3fn [2, 32, 4]
experts.up_proj.weight_scale_2 torch.float32 [2]
experts.down_proj.weight torch.uint8 [2, 64, 16]
experts.down_proj.weight_scale torch.float8_e4m3fn [2, 64, 2]
experts.down_proj.weight_scale_2 torch.float32 [2]""",
    )


def test_a_stored_call_keeps_its_meaning():
    """The bytes 0x72 are the codes 1 then 6, and the scales 2 and 0.25 halve them."""
    data = torch.full((1, 8), 0x72, dtype=torch.uint8)
    scale = torch.tensor([[2.0]]).to(torch.float8_e4m3fn)
    operands = torch.eye(2, 16), data, scale, torch.tensor(0.25), None, torch.ones(1), "nvfp4"
    ops = torch.ops.fp4pass
    canonical = ops.linear(*operands, "16bit", "activations=16bit batch_invariant=True")
    lowered = ops.lowered_linear(*operands, "cpu", "1:reference/16bit@4 17:cutlass/nvfp4/tiled")
    assert canonical.tolist() == lowered.tolist() == [[1.5], [4.0]]
