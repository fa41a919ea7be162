"""Save a tiny FLUX pipeline with an NVFP4 transformer, load it with diffusers, and draw with it.

The weights are random, so nothing is downloaded and the picture is noise.
"""

import tempfile

import torch
from diffusers import (
    AutoencoderKL,
    FlowMatchEulerDiscreteScheduler,
    FluxPipeline,
    FluxTransformer2DModel,
)

import fp4pass

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
transformer = FluxTransformer2DModel(
    in_channels=16,
    num_layers=1,
    num_single_layers=2,
    num_attention_heads=2,
    attention_head_dim=32,
    axes_dims_rope=(8, 8, 16),
    joint_attention_dim=32,
    pooled_projection_dim=32,
)
no_text = dict.fromkeys(["text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"])
prompt = {"prompt_embeds": torch.randn(1, 8, 32), "pooled_prompt_embeds": torch.randn(1, 32)}
vae = AutoencoderKL(shift_factor=0.0)
original = FluxPipeline(FlowMatchEulerDiscreteScheduler(), vae, transformer=transformer, **no_text)


def draw(pipeline: FluxPipeline) -> torch.Tensor:
    return pipeline.to(device)(
        **{name: tensor.to(device, torch.bfloat16) for name, tensor in prompt.items()},
        height=16,
        width=16,
        num_inference_steps=4,
        generator=torch.Generator().manual_seed(0),
        output_type="pt",
    ).images.float()


in_bf16 = draw(original.to(torch.bfloat16))
fp4pass.quantize(original.transformer, "nvfp4")
with tempfile.TemporaryDirectory() as folder:
    original.save_pretrained(folder)
    fp4pass.register()
    pipeline = FluxPipeline.from_pretrained(folder, dtype=torch.bfloat16, **no_text)

pipeline.transformer.compile_repeated_blocks(backend="fp4pass", fullgraph=True)
image = draw(pipeline)
print(pipeline.transformer.x_embedder)
print(f"image {tuple(image.shape)}, {(image - in_bf16).norm() / in_bf16.norm():.1%} from bf16's")
