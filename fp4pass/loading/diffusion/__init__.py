"""Single safetensors files, and the folders of diffusers' models.

    comfyui       the marks with which ComfyUI names a layer's format, and its older scaled FP8
    byte_orders   codes and scales in another producer's order, as ModelOpt's
    contents      a checkpoint's tensors, as quantized weights and plain ones
    conversion    diffusers' own conversion of original names, and of fused q/k/v
    filling       puts those contents into a module
    single_file   `load_into`
    folders       `load`, for a diffusers model
    registration  sends diffusers' `from_pretrained` there

diffusers is imported only for its own models.
"""
