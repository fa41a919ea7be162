"""Train a LoRA adapter on a model in NVFP4, and decode with it and without. Needs peft.

python examples/fine_tune.py [MODEL]
"""

import sys

import peft
import torch
import transformers

import fp4pass

source = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
torch.manual_seed(0)

tokenizer = transformers.AutoTokenizer.from_pretrained(source)
base = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype).to(device)
fp4pass.quantize(base, "nvfp4", ignore=["lm_head"])  # fp4pass.load gives a packed model too
config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
model = peft.get_peft_model(base, config)

text = "In NVFP4, each block of sixteen 4-bit weights shares one 8-bit scale."
ids = tokenizer(text, return_tensors="pt").input_ids.to(device)
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=5e-4)
model.train()
for step in range(1, 11):
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}")

decoder = fp4pass.Decoder(model, max_length=64, compile=device == "cuda")


def continued() -> str:
    start = ids[0, :7].tolist()
    return tokenizer.decode([*start, *decoder.generate(start, ids.shape[1] - len(start))])


print(f"with the adapter: {continued()!r}")
with model.disable_adapter():
    print(f"without: {continued()!r}")
