import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp4pass
from fp4pass.kernels import codec
from fp4pass.lowering.formats import FORMATS
from fp4pass.modules import PackedWeight
from fp4pass.weights import rounding
from tests.support.checkpoints import logits, packed_layers, resident_bytes, tiny_model
from tests.support.families import tiny_family
from tests.support.helpers import DEVICES, relative_error


def real_weight(module: PackedWeight):
    parts = (module.weight, module.weight_scale, module.format, module.weight_scale_2)
    return fp4pass.QuantWeight(*parts).dequantize()


def mlp():
    return nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 32, bias=False))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("format", FORMATS)
def test_weights_are_rounded_to_nearest(format, device, monkeypatch):
    for limit in ("_CHUNK", "_CPU_CHUNK"):
        monkeypatch.setattr(rounding, limit, 128 * 160)  # three chunks, the last partial
    layer = nn.Linear(160, 300, device=device, dtype=torch.bfloat16)
    model = nn.Sequential(layer)
    assert fp4pass.quantize(model, format) is model
    weight = real_weight(model[0])
    whole = codec.dequantize(codec.quantize(layer.weight.detach().float(), FORMATS[format]))
    # The global scale may differ in its last bit, and so round a tie the other way.
    assert torch.isclose(weight, whole, rtol=1e-5, atol=0).float().mean() > 0.99
    assert relative_error(weight, layer.weight) < (0.15 if "fp4" in format else 0.03)
    x = torch.randn(3, 160, device=device, dtype=torch.bfloat16)
    assert relative_error(model(x), F.linear(x.float(), weight, layer.bias.float())) < 0.01


@pytest.mark.parametrize("format", FORMATS)
def test_a_weight_of_zeros(format):
    model = nn.Sequential(nn.Linear(64, 8))
    nn.init.zeros_(model[0].weight)
    assert not real_weight(fp4pass.quantize(model, format)[0]).any()


@pytest.mark.quick
@pytest.mark.parametrize("format", ["nvfp4", "fp8_block"])
@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss", "nemotron_h"])
def test_experts_equal_the_original_with_rounded_weights(family, format):
    original = tiny_model(family)
    model = fp4pass.quantize(copy.deepcopy(original), format)
    assert resident_bytes(model) < 0.4 * resident_bytes(original)
    layers = packed_layers(model)
    assert not [name for name in layers if name.endswith(("gate", "router"))]
    assert sum(name.endswith(".experts") for name in layers) == 1
    for name, module in layers.items():
        twin = original.get_submodule(name)
        if isinstance(module, fp4pass.QuantLinear):
            rounded = {"weight": real_weight(module)}
        elif family == "nemotron_h":
            rounded = {name: real_weight(child) for name, child in module.named_children()}
        else:
            gate, up, down = map(real_weight, (module.gate_proj, module.up_proj, module.down_proj))
            rounded = {"gate_up_proj": torch.cat((gate, up), 1), "down_proj": down}
            if family == "gpt_oss":
                interleaved = torch.stack((gate, up), 2).flatten(1, 2)
                rounded = {"gate_up_proj": interleaved.mT, "down_proj": down.mT}
        for key, weight in rounded.items():
            assert relative_error(weight, getattr(twin, key)) < 0.12
            getattr(twin, key).data.copy_(weight)
    assert relative_error(logits(model), logits(original)) < 1e-5


def test_a_tied_head_stays_tied():
    model = fp4pass.quantize(tiny_model(tie_word_embeddings=True), "nvfp4")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert "lm_head" in packed_layers(fp4pass.quantize(tiny_model(), "nvfp4"))


@pytest.mark.parametrize(
    ("ignore", "left"),
    [
        (["lm_head", "self_attn"], {"gate_proj", "up_proj", "down_proj"}),
        (["model.layers.*"], {"lm_head"}),
        (["re:.*_proj"], {"lm_head"}),
        ("model", {"lm_head"}),
    ],
)
def test_ignore(ignore, left):
    model = fp4pass.quantize(tiny_model(), "mxfp4", ignore=ignore)
    assert {name.split(".")[-1] for name in packed_layers(model)} == left


def test_a_second_format_for_the_layers_that_are_left():
    model = fp4pass.quantize(mlp(), "nvfp4", ignore=["2"])
    fp4pass.quantize(model, "fp8_channel")
    assert [layer.format for layer in model[::2]] == ["nvfp4", "fp8_channel"]


def test_shared_layers_and_weights_stay_shared():
    shared, twin = nn.Linear(32, 32), nn.Linear(32, 32)
    twin.weight = shared.weight
    model = fp4pass.quantize(nn.Sequential(shared, shared, twin), "nvfp4")
    assert isinstance(model[0], fp4pass.QuantLinear)
    assert model[1] is model[0]
    assert model[2].weight is model[0].weight
    assert model[2].bias is twin.bias


@pytest.mark.quick
def test_layers_whose_parent_reads_the_weight_are_left(caplog):
    model = nn.Sequential(nn.TransformerEncoderLayer(64, 2, 64, batch_first=True), mlp()).eval()
    x = torch.randn(2, 5, 64)
    with torch.no_grad():
        before = model(x)
        fp4pass.quantize(model, "fp8_channel")
        assert relative_error(model(x), before) < 0.05
    assert list(packed_layers(model)) == ["1.0", "1.2"]
    assert "and 2 more: TransformerEncoderLayer reads its weight" in caplog.text


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def hooked():
    layer = nn.Linear(32, 8)
    layer.register_forward_hook(lambda module, args, out: -out)
    return layer


@pytest.mark.quick
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: nn.Linear(40, 8), "K=40 is not a multiple of nvfp4's scale block of 16"),
        (lambda: Doubling(32, 8), "Doubling has a forward of its own"),
        (hooked, "it has hooks"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(32, 8)), "not a plain parameter"),
        (lambda: nn.MultiheadAttention(32, 2), "MultiheadAttention reads its weight"),
    ],
)
def test_a_layer_that_cannot_be_packed_is_left_with_a_warning(make, reason, caplog):
    model = nn.Sequential(make(), nn.Linear(32, 8))
    assert list(packed_layers(fp4pass.quantize(model, "nvfp4"))) == ["1"]
    assert reason in caplog.text
    with pytest.raises(fp4pass.Error, match=f"nothing to quantize.*{reason}"):
        fp4pass.quantize(model, "nvfp4")


def test_a_failure_leaves_the_model_unchanged():
    model = mlp()
    with pytest.raises(fp4pass.Error, match="'lm_haed' in ignore matches no module"):
        fp4pass.quantize(model, "nvfp4", ignore=["lm_haed"])
    with pytest.raises(fp4pass.Error, match="unknown format 'int4'"):
        fp4pass.quantize(model, "int4")
    with pytest.raises(fp4pass.Error, match="rounding must be 'nearest' or 'search', not 'up'"):
        fp4pass.quantize(model, "nvfp4", rounding="up")
    with pytest.raises(fp4pass.Error, match=r"wrap it in nn\.Sequential"):
        fp4pass.quantize(model[0], "nvfp4")
    model[2].weight.data[3, 3] = torch.nan
    with pytest.raises(fp4pass.Error, match="2: the weight holds NaN"):
        fp4pass.quantize(model, "mxfp4")
    assert not packed_layers(model)


def block_errors(module, original):
    spec = FORMATS[module.format]
    squares = (real_weight(module).double() - original.double()).square()
    return codec._blocks(squares, spec).sum((1, 3))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("size", [1e-25, 1.0, 1e25])
@pytest.mark.parametrize("format", FORMATS)
def test_the_search_makes_no_block_worse(format, size, device):
    layer = nn.Linear(160, 300, device=device)
    nn.init.normal_(layer.weight, std=size).data[:2] = 0
    nearest, search = (
        block_errors(fp4pass.quantize(nn.Sequential(layer), format, rounding=r)[0], layer.weight)
        for r in ("nearest", "search")
    )
    assert (search <= nearest * (1 + 1e-4)).all()
    gain = {"nvfp4": 0.25, "mxfp4": 0.04, "fp8_channel": 0.1}.get(format, -1e-6)
    assert search.sum() < (1 - gain) * nearest.sum()


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_the_search_is_close_to_trying_every_scale(format):
    layer = nn.Linear(128, 64)
    blocks = nn.init.normal_(layer.weight).detach().view(64, -1, FORMATS[format].block_k)
    packed = fp4pass.quantize(nn.Sequential(layer), format, rounding="search")[0]
    steps = 2.0 ** torch.arange(-20, 20)
    if format == "nvfp4":
        steps = (
            torch.arange(1, 127).byte().view(torch.float8_e4m3fn).float() * packed.weight_scale_2
        )
    errors = [(codec.round_e2m1(blocks / s) * s - blocks).square().sum(-1) for s in steps]
    least = torch.stack(errors).amin(0).sum()
    assert 0.999 < block_errors(packed, layer.weight).sum() / least < 1.01


def test_the_search_measures_the_rounding_that_is_done():
    x = torch.cat((torch.arange(4096) / 512, torch.logspace(-4, 3, 4096)))
    assert torch.equal(codec._rounding_error(x, FORMATS["nvfp4"]), codec.round_e2m1(x) - x)
    assert torch.equal(codec._rounding_error(x, FORMATS["mxfp8"]), codec.encode_e4m3(x).float() - x)


@pytest.mark.parametrize("rounding", ["nearest", "search"])
def test_layers_that_engines_join_share_a_global_scale(rounding):
    model = fp4pass.quantize(tiny_model("qwen2_moe"), "nvfp4", rounding=rounding)
    attention, moe = model.model.layers[0].self_attn, model.model.layers[0].mlp
    q, k, v, o = (getattr(attention, f"{x}_proj").weight_scale_2 for x in "qkvo")
    assert q == k == v != o
    for block in (moe.experts, moe.shared_expert):
        assert torch.equal(block.gate_proj.weight_scale_2, block.up_proj.weight_scale_2)
    assert len(moe.experts.up_proj.weight_scale_2.unique()) == 4


def test_a_far_smaller_weight_keeps_its_own_global_scale():
    layers = {"q_proj": nn.Linear(64, 32), "k_proj": nn.Linear(64, 32)}
    layers["k_proj"].weight.data *= 1e-7
    model = fp4pass.quantize(nn.ModuleDict(layers), "nvfp4")
    assert relative_error(real_weight(model.k_proj), layers["k_proj"].weight) < 0.12


@pytest.mark.quick
@pytest.mark.parametrize("format", ["nvfp4", "fp8_tensor"])
def test_gpt2s_conv1d_is_a_linear_layer(format):
    model = tiny_family("gpt2")
    twin = copy.deepcopy(model)
    packed = packed_layers(fp4pass.quantize(model, format))
    assert {name.rpartition(".")[2] for name in packed} == {"c_attn", "c_proj", "c_fc"}
    for name, layer in packed.items():
        real, weight = codec.dequantize(layer.projection()).T, twin.get_submodule(name).weight
        assert relative_error(real, weight) < 0.11
        weight.data = real
    assert relative_error(logits(model), logits(twin)) < 1e-5
