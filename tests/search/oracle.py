"""How far from eager mode a result may be: a rewrite may round less than its source, never more.

The source runs in eager mode with float64 shadows of its tensors. One shadow is never rounded. In
the others, each op that rounds in the source has its operands and its result moved at random by
about that rounding. Their spread shows, for each element, what rounding in the source's own dtypes
can do to it, with cancellation, underflow and the steps of a quantizer all counted.

Shadows belong to storages, so aliases and writes need no rules. A cast to FP8 is part of what a
program means, and is kept. Integers are shadowed only if they come from a float32's bits, as an MX
quantizer's exponents do.
"""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fp4pass.ops import BOUND
from tests.search.stand_ins import scaled_product

aten = torch.ops.aten
ROUNDED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
LONGEST_SUM = 256  # terms, whose roundings add up to the square root of that
MARGIN = 2  # over the furthest sample, since the samples are few
GROUPED = ("aten::_grouped_mm", "transformers::grouped_mm_fallback")
UNDECLARED_WRITERS = (aten.native_batch_norm.default,)


def noise_level(dtype):
    """Two roundings to the dtype, and those of a sum, which is in float32 at least."""
    accumulator = torch.promote_types(dtype, torch.float32)
    return torch.finfo(dtype).eps + LONGEST_SUM**0.5 * torch.finfo(accumulator).eps / 2


def safe_range(dtype):
    """Above this a value overflows, or a sum of such values does in some order of its terms."""
    accumulator = torch.promote_types(dtype, torch.float32)
    return min(torch.finfo(dtype).max, torch.finfo(accumulator).max / LONGEST_SUM)


class Shadows(TorchDispatchMode):
    def __init__(self, samples):
        super().__init__()
        self._count = 1 + samples
        self._storages = weakref.WeakKeyDictionary()  # by storage, then by dtype
        self._generator = torch.Generator().manual_seed(0)
        self.is_undefined = False  # from a top-k on that could have given other ids

    def of(self, tensor):
        """The unrounded values and then each sample, stacked."""
        return self._view(tensor) if self._has(tensor) else _widened(tensor)[None]

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        operands = _tensors([args, list(kwargs.values())])
        if any(type(t) not in (torch.Tensor, torch.nn.Parameter) for t in operands):
            return NotImplemented  # a subclass runs ops on its inner tensors, which come back here
        if func in BOUND:  # its steps round, and write to its states
            with self:
                return BOUND[func].definition(*args[:-1])
        with self:  # inside a subclass, `to` and `reshape` arrive whole, and pass for views
            if func.is_view and (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if func == aten.view.dtype:
            self._reinterpret(*args)
        if func.is_view or "empty" in func.__name__:
            return func(*args, **kwargs)
        if func._schema.is_mutable or func in UNDECLARED_WRITERS:
            return self._write(func, args, kwargs, operands)
        result = func(*args, **kwargs)
        outputs = _tensors([result])
        if func == aten.topk.default and not _is_only_top_k(outputs[0], *args, **kwargs):
            self.is_undefined = True
        if outputs and (_is_shadowed(outputs[0].dtype) or any(map(self._holds_bits, operands))):
            self._compute(func, args, kwargs, operands, outputs)
        return result

    def _holds_bits(self, tensor):
        return self._has(tensor) and not _is_shadowed(tensor.dtype)

    def _takes_shadows(self, tensor):
        return _is_shadowed(tensor.dtype) or self._has(tensor)

    def _reinterpret(self, tensor, dtype):
        reads_bits = self._has(tensor) and (tensor.dtype, dtype) == (torch.float32, torch.int32)
        if reads_bits or (self._holds_bits(tensor) and tensor.itemsize == dtype.itemsize):
            by_dtype = self._storages[tensor.untyped_storage()]
            by_dtype[dtype] = _widened(by_dtype[tensor.dtype].to(tensor.dtype).view(dtype))

    def _compute(self, func, args, kwargs, operands, outputs):
        dtype = outputs[0].dtype
        if not any(map(self._has, operands)) and func.namespace == "aten":
            if dtype not in ROUNDED:
                return
            exact = _tensors([_call_wide(func, args, kwargs, _widened)])[0]
            if dtype != torch.float64 and torch.equal(exact, outputs[0].double()):
                return
        samples = {}
        for operand in operands:
            samples[id(operand)] = self.of(operand).expand(self._count, *operand.shape)
            level = dtype if dtype in ROUNDED else operand.dtype
            if operand.is_floating_point() and level in ROUNDED:
                samples[id(operand)] = self._moved(samples[id(operand)], level)
        if not _is_shadowed(dtype):
            self._view(outputs[0])  # which makes it hold bits
        self._store(outputs, self._run(func, args, kwargs, samples))
        if func == aten.gelu.default:
            self._view(outputs[0]).add_(samples[id(args[0])] * self._gelu_noise(outputs[0]))
        if func == aten._scaled_dot_product_flash_attention_for_cpu.default:
            self._view(outputs[0]).add_(_nan_scores(*(samples[id(each)] for each in args[:2])))
        if func.name() in GROUPED and _has_falling_offsets(*args, **kwargs):
            self._view(outputs[0]).fill_(torch.nan)

    def _gelu_noise(self, output):
        """1 + erf cancels for a negative x. torch's own kernels are off by up to 2.6 eps * x."""
        level = 3 * torch.finfo(torch.promote_types(output.dtype, torch.float32)).eps
        return level * self._noise((self._count, *output.shape))

    def _noise(self, shape):
        noise = torch.empty(shape).uniform_(-1, 1, generator=self._generator)
        noise[0] = 0
        return noise

    def _write(self, func, args, kwargs, operands):
        if not any(t.dtype in ROUNDED or self._has(t) for t in operands):
            return func(*args, **kwargs)
        samples = {
            id(t): self._view(t) if self._takes_shadows(t) else torch.stack([t] * self._count)
            for t in operands
        }
        runs = self._run(func, args, kwargs, samples)
        result = func(*args, **kwargs)
        if not any(0 in t.stride() for t in _tensors([result])):  # which `copy_` cannot write to
            self._store(_tensors([result]), runs)
        return result

    def _run(self, func, args, kwargs, samples):
        return [
            _tensors([_call_wide(func, args, kwargs, lambda t, i=i: samples[id(t)][i])])
            for i in range(self._count)
        ]

    def _store(self, outputs, runs):
        for output, samples in zip(outputs, zip(*runs, strict=True), strict=True):
            if self._takes_shadows(output) and output.numel() and samples[0].shape == output.shape:
                stacked = _widened(torch.stack(samples))
                rounds = output.dtype in ROUNDED
                self._view(output).copy_(self._moved(stacked, output.dtype) if rounds else stacked)

    def _moved(self, samples, dtype):
        """Below the normal range, a rounding is a fixed step, but never more than the value.

        Only every other sample overflows. A rewrite need not, and then has the later roundings.
        """
        level = noise_level(dtype)
        relative = (level * torch.finfo(dtype).tiny / samples.abs()).clamp_(level, 1)
        moved = relative.mul_(self._noise(samples.shape)).add_(1).mul_(samples)
        moved[1::2] *= torch.where(moved[1::2].abs() > safe_range(dtype), torch.inf, 1)
        return moved

    def _has(self, tensor):
        return tensor.dtype in self._storages.get(tensor.untyped_storage(), ())

    def _view(self, tensor):
        storage = tensor.untyped_storage()
        by_dtype = self._storages.setdefault(storage, {})
        if tensor.dtype not in by_dtype:
            values = _widened(torch.empty(0, dtype=tensor.dtype).set_(storage))
            by_dtype[tensor.dtype] = values.repeat(self._count, 1)
        whole = by_dtype[tensor.dtype]
        shape, strides = (self._count, *tensor.shape), (whole.shape[1], *tensor.stride())
        return whole.as_strided(shape, strides, tensor.storage_offset())


def _nan_scores(query, keys):
    """NaN for a query that is not finite or that meets a NaN key, and else zero.

    The formula is NaN there, but torch's fused attention on the CPU can give zeros.
    """
    by_head = keys.isnan().flatten(-2).any(-1)
    poisoned = by_head.repeat_interleave(query.shape[-3] // keys.shape[-3], -1)[..., None, None]
    return (0 * query).sum(-1, keepdim=True).where(~poisoned, torch.nan)


def _has_falling_offsets(a, b, offs=None, *_, **__):
    """Both ops ask for cumulative counts. On the CPU, they read others as Python's slices would."""
    return offs is not None and bool((offs.diff(prepend=offs.new_zeros(1)) < 0).any())


def _is_only_top_k(values, source, k, dim=-1, largest=True, *_, **__):
    """torch does not say which of equal values it picks, nor their order if they are not sorted."""
    ordered = source.sort(dim, descending=largest).values
    contenders = ordered.narrow(dim, 0, min(k + 1, source.shape[dim]))
    differ = bool((contenders.double().diff(dim=dim).abs() > 0).all())
    return differ and torch.equal(values, ordered.narrow(dim, 0, k))


def _is_shadowed(dtype):
    return dtype.is_floating_point or dtype == torch.bool


def _widened(tensor):
    return tensor.double() if tensor.is_floating_point() else tensor


def _tensors(values):
    found = []
    for value in values:
        if isinstance(value, list | tuple):
            found += _tensors(value)
        elif isinstance(value, torch.Tensor):
            found.append(value)
    return found


def _call_wide(func, args, kwargs, sample):
    """In float64, or in float32 for the ops that have no such kernel."""
    narrow = func.namespace != "aten" or func == aten._grouped_mm.default

    def convert(value):
        if isinstance(value, list | tuple):
            return [convert(item) for item in value]
        if isinstance(value, torch.dtype) and value in ROUNDED:
            return torch.float32 if narrow else torch.float64
        if not isinstance(value, torch.Tensor):
            return value
        if not narrow:
            return sample(value)
        return sample(value).float() if value.dtype in ROUNDED else value

    func = scaled_product if func == aten._scaled_mm.default else func
    return func(*convert(args), **{key: convert(value) for key, value in kwargs.items()})


def disagreement(actual, eager, shadows):
    """A sentence on the first element that rounding does not explain, or None.

    Nothing is asked of an element that the source does not keep finite, with or without rounding.
    """
    is_exact = actual == shadows[0].to(actual.dtype)  # which may be an overflow
    actual, eager, shadows = actual.double(), eager.double(), shadows.double()
    exact = shadows[0]
    allowed = MARGIN * (torch.cat([shadows, eager[None]]) - exact).abs().amax(0)
    wrong = allowed.isfinite() & ~((actual - exact).abs() <= allowed) & ~is_exact
    if not wrong.any():
        return None
    at = tuple(wrong.nonzero()[0].tolist())
    return (
        f"{int(wrong.sum())} of {wrong.numel()} elements are off: {list(at)} is {actual[at]:.9g},"
        f" eager mode gives {eager[at]:.9g} and float64 {exact[at]:.9g} +- {allowed[at]:.2g}"
    )
