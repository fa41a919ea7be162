"""Answers from a `Decoder`, and two other ways of getting them."""

import torch


def answers(decoder, prompts, count, **settings):
    found = [[] for _ in prompts]
    for index, token in decoder.generate_batch(prompts, count, **settings):
        found[index].append(token)
    return found


def generated(model, prompt, count, **settings):
    ids = torch.tensor([prompt], device=model.device)
    out = model.generate(ids, max_new_tokens=count, **{"do_sample": False, **settings})
    return out[0, len(prompt) :].tolist()


@torch.no_grad()
def uncached(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        ids = torch.tensor([tokens], device=model.device)
        tokens.append(int(model(input_ids=ids, use_cache=False).logits[0, -1].argmax()))
    return tokens[len(prompt) :]
