"""Text generation on compiled graphs.

decoder     `Decoder`: checks a request, and yields its tokens
custom      the same loop for transformers' `generate(custom_generate=...)`
sampling    from logits to tokens
engine      picks a runner for a model, and lets one answer at a time use it
runner      what a runner is: it reads prompts and takes steps
layered     the fast runner: each kind of layer compiled once, in CUDA graphs of our own
whole       the runner for any other model: transformers' static cache, and one graph
layer_cache the layered runner's cache and attention, as transformers' layers see them
building    building the kernels of a model side by side
cuda_graphs recording and replaying
shadow      a copy of a model's modules that shares its weights
adapters    keeps a shadow's PEFT adapters up with the model's
checks      whether a runner computes what the model does
"""
