"""What each of TensorRT's layers computes, by its documentation, for tensorrt_evaluator.py."""

import ctypes

import numpy as np
import torch
import torch.nn.functional as F

DTYPES = {
    "FLOAT": torch.float32,
    "HALF": torch.float16,
    "BF16": torch.bfloat16,
    "INT64": torch.int64,
    "INT32": torch.int32,
    "INT8": torch.int8,
    "UINT8": torch.uint8,
    "BOOL": torch.bool,
    # Held as their values.
    "FP8": torch.float32,
    "FP4": torch.float32,
    "E8M0": torch.float32,
    "INT4": torch.int8,
}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


class _Weights(ctypes.Structure):
    """nvinfer1::Weights."""

    _fields_ = (("type", ctypes.c_int32), ("values", ctypes.c_void_p), ("count", ctypes.c_int64))


def memory_of(layer, attribute="weights"):
    """A constant layer's bytes, as a view. Python gets no array for a type that numpy lacks."""
    weights = getattr(layer, attribute)
    if isinstance(weights, np.ndarray):
        address, size = weights.ctypes.data, weights.nbytes
    else:
        # A pybind11 object starts with a pointer to the C++ value.
        pointer = ctypes.c_void_p.from_address(id(weights) + object.__basicsize__).value
        raw = _Weights.from_address(pointer)
        assert (raw.type, raw.count) == (int(weights.dtype), weights.size)
        bits = {"FP4": 4, "INT4": 4, "BF16": 16}.get(weights.dtype.name, 8)
        address, size = raw.values, raw.count * bits // 8
    return torch.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype=torch.uint8)


def constant(layer):
    kind, raw = layer.get_output(0).dtype.name, memory_of(layer).clone()
    if kind in ("FP4", "INT4"):
        codes = torch.stack((raw % 16, raw // 16), -1).long()  # the first element is the low nibble
        values = E2M1[codes] if kind == "FP4" else torch.where(codes < 8, codes, codes - 16)
    elif kind == "E8M0":
        values = torch.exp2(raw.double() - 127)
    else:
        values = raw.view(torch.float8_e4m3fn if kind == "FP8" else DTYPES[kind])
    return values.reshape(tuple(layer.shape))


def rounded(x, kind):
    """To nearest, ties to the even code, saturating."""
    if kind == "FP8":
        return x.clamp(-448, 448).to(torch.float8_e4m3fn).float()
    assert kind == "FP4"
    evens_first = E2M1[[0, 2, 4, 6, 1, 3, 5, 7]]  # argmin takes the first of equals
    return evens_first[(x.abs().clamp(max=6)[..., None] - evens_first).abs().argmin(-1)] * x.sign()


def dims(layer, attribute):
    """A layer's attribute as a list, or None if it was never set."""
    try:
        value = getattr(layer, attribute)
    except RuntimeError:  # one of the two ways in which the bindings say so
        return None
    return None if value is None else list(value)


def spread(layer, scale, x):
    """A quantization scale, repeated to the shape of `x`."""
    if scale.dim() == 0:
        return scale.float()
    assert scale.dim() == x.dim()
    blocks = [size // count for size, count in zip(x.shape, scale.shape, strict=True)]
    if block_shape := dims(layer, "block_shape"):
        assert blocks == block_shape
    else:
        assert all(block == 1 for axis, block in enumerate(blocks) if axis != layer.axis)
    for axis, block in enumerate(blocks):
        scale = scale.repeat_interleave(block, axis)
    return scale.float()


def dynamic_quantize(layer, x, global_scale=None):
    assert layer.axis == x.dim() - 1 and x.dim() in (2, 3)
    kind, blocks = layer.to_type.name, x.float().unflatten(-1, (-1, layer.block_size))
    wanted = blocks.abs().amax(-1) / {"FP4": 6, "FP8": 448}[kind]
    if layer.scale_type.name == "E8M0":
        scale = step = torch.exp2(wanted.double().log2().ceil().clamp(min=-127)).float()
    else:
        scale = rounded(wanted / global_scale, "FP8")
        step = scale * global_scale
    codes = torch.where(step[..., None] > 0, blocks / step[..., None], 0)
    return rounded(codes, kind).flatten(-2), scale


def shuffle(layer, x, shape=None):
    def permuted(tensor, order):
        return tensor.permute([order[axis] for axis in range(tensor.dim())])

    x = permuted(x, layer.first_transpose)
    sizes = dims(layer, "reshape_dims") if shape is None else shape.tolist()
    if sizes is not None:
        if layer.zero_is_placeholder:
            sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
        x = x.reshape(sizes)
    return permuted(x, layer.second_transpose)


def slice_(layer, x, start=None, shape=None, stride=None, fill=None):
    assert layer.mode.name == ("STRICT_BOUNDS" if fill is None else "FILL")
    given = {"start": start, "shape": shape, "stride": stride}
    values = (list(getattr(layer, k)) if v is None else v.tolist() for k, v in given.items())
    for axis, (first, count, step) in enumerate(zip(*values, strict=True)):
        index, size = first + step * torch.arange(count), x.shape[axis]
        if fill is not None:
            assert fill.dtype == x.dtype
            x = torch.cat([x, fill.expand(*x.shape[:axis], 1, *x.shape[axis + 1 :])], axis)
            index = torch.where((index >= 0) & (index < size), index, size)
        x = x.index_select(axis, index)
    return x


def gather(layer, x, index):
    if layer.mode.name == "ELEMENT":
        return x.gather(layer.axis, index.long())
    assert layer.mode.name == "DEFAULT" and layer.num_elementwise_dims == 0
    return x[(slice(None),) * layer.axis + (index.long(),)]


def axes_of(mask):
    return [axis for axis in range(8) if mask >> axis & 1]


def reduce(layer, x):
    how = {"SUM": torch.sum, "AVG": torch.mean, "MAX": torch.amax, "MIN": torch.amin}
    return how[layer.op.name](x, axes_of(layer.axes), keepdim=layer.keep_dims)


def normalization(layer, x, scale, bias):
    assert layer.num_groups == 1
    variance, mean = torch.var_mean(x.float(), axes_of(layer.axes), correction=0, keepdim=True)
    return (x - mean) * torch.rsqrt(variance + layer.epsilon) * scale + bias


def matrix_multiply(layer, a, b):
    assert a.dtype == b.dtype and a.dim() == b.dim()
    how = {"NONE": lambda t: t, "TRANSPOSE": lambda t: t.mT}
    return how[layer.op0.name](a.float()) @ how[layer.op1.name](b.float())


def fill(layer, shape=None, start=None, step=None):
    assert layer.operation.name == "LINSPACE"
    sizes = list(layer.shape) if shape is None else shape.tolist()
    start, step = (layer.alpha if start is None else start), (layer.beta if step is None else step)
    index = torch.stack(torch.meshgrid([torch.arange(size) for size in sizes], indexing="ij"), -1)
    return start + (index * step).sum(-1)


def convolution(layer, x, kernel=None, bias=None):
    assert not any((*layer.pre_padding, *layer.post_padding))
    if layer.bias.size:
        bias = memory_of(layer, "bias").clone().view(x.dtype)
    if kernel is None:
        kernel = memory_of(layer, "kernel").clone().view(x.dtype)
        kernel = kernel.view(layer.num_output_maps, -1, *layer.kernel_size_nd)
    stride, dilation = tuple(layer.stride_nd), tuple(layer.dilation_nd)
    convolve = F.conv3d if len(stride) == 3 else F.conv2d
    return convolve(x, kernel, bias, stride, 0, dilation, layer.num_groups)


def top_k(layer, x):
    (axis,) = axes_of(layer.axes)
    return tuple(x.topk(layer.k, axis, largest=layer.op.name == "MAX"))


def scatter(layer, x, index, updates):
    if layer.mode.name == "ELEMENT":
        places = index.sort(layer.axis).values
        assert places.diff(dim=layer.axis).all(), "two updates of one element are undefined"
        return x.scatter(layer.axis, index.long(), updates)
    return x.index_put(tuple(index.long().unbind(-1)), updates)


def cumulative(layer, x, axis):
    assert layer.op.name == "SUM" and not layer.reverse and axis.dim() == 0
    return x.cumsum(int(axis)) - (x if layer.exclusive else 0)


def cache_update(layer, cache, update, starts):
    assert layer.get_input(0).is_network_input and layer.get_output(0).is_network_output
    cache = cache.clone()
    for row, start in enumerate(starts.tolist()):
        assert 0 <= start <= cache.shape[2] - update.shape[2]
        cache[row, :, start : start + update.shape[2]] = update[row]
    return cache


def attention(layer, query, key, value, mask, scale=None, query_lengths=None, lengths=None):
    """The layer has no scale. It adds its mask, and reads only the keys within each length."""
    how = layer.attention
    assert (how.norm_op.name, how.causal_kind.name) == ("SOFTMAX", "NONE")
    assert scale is None and query_lengths is None  # the scale would quantize the softmax
    assert query.dtype == key.dtype == value.dtype == mask.dtype and mask.shape[3] == key.shape[2]
    group, outs = query.shape[1] // key.shape[1], []
    for row, n in enumerate([None] * len(query) if lengths is None else lengths.tolist()):
        k, v = (t[row, :, :n].float().repeat_interleave(group, 0) for t in (key, value))
        added = mask.expand(len(query), -1, -1, -1)[row, ..., :n].float()
        outs.append((query[row].float() @ k.mT + added).softmax(-1) @ v)
    return torch.stack(outs)


def unsqueeze(layer, x, axes):
    for axis in sorted(axis % (x.dim() + len(axes)) for axis in axes.tolist()):
        x = x.unsqueeze(axis)
    return x


def activation(layer, x):
    if layer.type.name == "SOFTPLUS":
        return layer.alpha * F.softplus(layer.beta * x)
    return ACTIVATIONS[layer.type.name](x)


def elementwise(layer, a, b):
    assert a.dim() == b.dim() and (a.dtype == b.dtype or layer.op.name == "POW")
    return ELEMENTWISE[layer.op.name](a, b)


ELEMENTWISE = {
    "SUM": torch.add,
    "SUB": torch.sub,
    "PROD": torch.mul,
    "DIV": lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "FLOOR_DIV": torch.floor_divide,
    "POW": torch.pow,
    "MAX": torch.maximum,
    "MIN": torch.minimum,
    "EQUAL": torch.eq,
    "LESS": torch.lt,
    "GREATER": torch.gt,
    "AND": torch.logical_and,
    "OR": torch.logical_or,
    "XOR": torch.logical_xor,
}
UNARY = {"NOT": torch.logical_not, "RECIP": torch.reciprocal}  # the rest have torch's names
ACTIVATIONS = {
    "RELU": F.relu,
    "SIGMOID": torch.sigmoid,
    "TANH": torch.tanh,
    "GELU_ERF": F.gelu,
    "GELU_TANH": lambda x: F.gelu(x, approximate="tanh"),
}
# For each type of layer: its class, and its function of (layer, *inputs).
LAYERS = {
    "ACTIVATION": ("Activation", activation),
    "ATTENTION_INPUT": ("AttentionInput", attention),
    "ATTENTION_OUTPUT": ("AttentionOutput", lambda layer, x: x),
    "CAST": ("Cast", lambda layer, x: x),
    "CONCATENATION": ("Concatenation", lambda layer, *xs: torch.cat(xs, layer.axis)),
    "CONDITIONAL_INPUT": ("IfConditionalInput", lambda layer, x: x),
    "CONSTANT": ("Constant", constant),
    "CONVOLUTION": ("Convolution", convolution),
    "CUMULATIVE": ("Cumulative", cumulative),
    "DEQUANTIZE": ("Dequantize", lambda layer, x, scale: x * spread(layer, scale, x)),
    "DYNAMIC_QUANTIZE": ("DynamicQuantize", dynamic_quantize),
    "ELEMENTWISE": ("ElementWise", elementwise),
    "FILL": ("Fill", fill),
    "GATHER": ("Gather", gather),
    "IDENTITY": ("Identity", lambda layer, x: x),
    "KV_CACHE_UPDATE": ("KVCacheUpdate", cache_update),
    "MATRIX_MULTIPLY": ("MatrixMultiply", matrix_multiply),
    "NORMALIZATION": ("Normalization", normalization),
    "QUANTIZE": (
        "Quantize",
        lambda layer, x, scale: rounded(x.float() / spread(layer, scale, x), layer.to_type.name),
    ),
    "REDUCE": ("Reduce", reduce),
    "SCATTER": ("Scatter", scatter),
    "SELECT": ("Select", lambda layer, *xs: torch.where(*xs)),
    "SHAPE": ("Shape", lambda layer, x: torch.tensor(x.shape)),
    "SHUFFLE": ("Shuffle", shuffle),
    "SLICE": ("Slice", slice_),
    "SOFTMAX": ("SoftMax", lambda layer, x: x.softmax(*axes_of(layer.axes))),
    "TOPK": ("TopK", top_k),
    "UNARY": (
        "Unary",
        lambda layer, x: (UNARY.get(layer.op.name) or getattr(torch, layer.op.name.lower()))(x),
    ),
    "UNSQUEEZE": ("Unsqueeze", unsqueeze),
}
