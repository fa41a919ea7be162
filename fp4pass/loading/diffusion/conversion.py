"""diffusers' own conversion from a model's original names, which also splits fused q/k/v.

It is written for 16-bit tensors. Each quantized weight goes through it as a tensor of the same
shape that holds only a label for each row, and codes and scales then follow the labels.
"""

import bisect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from diffusers.loaders import single_file_model
from torch import Tensor

from fp4pass.kernels.errors import Error
from fp4pass.loading import layouts
from fp4pass.loading.diffusion.contents import Contents, Weight
from fp4pass.loading.stored import CPU, META, Stored, derive

_RESHAPES = {"view", "reshape", "flatten", "unflatten"}
_MOVES = {"chunk", "split", "unbind", "cat", "concat", "stack", "__getitem__"}
_MOVES |= {"permute", "transpose", "contiguous", "clone"}


class _Rows(Tensor):
    """A weightless tensor of [..., K] with `labels` of [..., 1], whose rows can only be moved."""

    labels: Tensor
    origin: str

    @staticmethod
    def of(header: Tensor, labels: Tensor, origin: str) -> "_Rows":
        rows = header.as_subclass(_Rows)
        rows.labels, rows.origin = labels, origin
        return rows

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs, name = dict(kwargs or {}), func.__name__
        result = super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        headers = result if isinstance(result, tuple | list) else [result]
        if name != "__setitem__" and not any(isinstance(header, Tensor) for header in headers):
            return result
        operands = [*args, *kwargs.values()]
        flat = (item for o in operands for item in (o if isinstance(o, tuple | list) else [o]))
        first = next(item for item in flat if isinstance(item, _Rows))
        refusal = Error(
            f"diffusers' conversion applies {name} to {first.origin}, "
            "but only whole rows of a quantized weight can be moved"
        )
        if name not in _RESHAPES | _MOVES or any(h.shape[-1:] != first.shape[-1:] for h in headers):
            raise refusal
        try:
            if name in _RESHAPES:
                moved = first.labels.reshape(*result.shape[:-1], 1)
            else:
                moved = func(*_labels(args), **{k: _labels(v) for k, v in kwargs.items()})
        except (IndexError, RuntimeError) as error:  # it needs the columns
            raise refusal from error
        for header, labels in zip(headers, moved if headers is result else [moved], strict=True):
            if labels.shape != (*header.shape[:-1], 1):
                raise refusal
            header.labels, header.origin = labels, first.origin
        return result


def _labels(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return type(value)(map(_labels, value))
    return value.labels if isinstance(value, _Rows) else value


def function_for(model: Any) -> Callable[..., dict[str, Any]] | None:
    name = single_file_model._get_single_file_loadable_mapping_class(type(model))
    entry: Any = single_file_model.SINGLE_FILE_LOADABLE_CLASSES.get(name, {})
    function: Callable[..., dict[str, Any]] | None = entry.get("checkpoint_mapping_fn")
    return function


def convert(contents: Contents, function: Callable[..., dict[str, Any]], model: Any) -> Contents:
    """The contents under the model's names."""
    shapes = {key: layouts.codes(w.parts[0]).shape for key, w in contents.weights.items()}
    starts = [0, *itertools.accumulate(shape[0] for shape in shapes.values())]
    state = {name: tensor.read(CPU) for name, tensor in contents.plain.items()}
    for (key, weight), start in zip(contents.weights.items(), starts, strict=False):
        shape = shapes[key]
        shape = layouts.shape_of(layouts.codes(weight.parts[0])) if len(shape) == 2 else shape
        labels = torch.arange(start, start + shape[0], device=CPU)
        labels = labels.view(-1, *[1] * (len(shape) - 1)).expand(*shape[:-1], 1)
        state[key] = _Rows.of(torch.empty(shape, device=META), labels, key)
    try:
        converted = function(checkpoint=state, config=dict(model.config))
    except Error:
        raise
    except (LookupError, RuntimeError, ValueError) as error:
        raise Error(
            f"the file has neither the names of this {type(model).__name__} nor original ones that "
            f"diffusers can convert: {type(error).__name__}: {error}"
        ) from error
    stored = list(contents.weights.values())
    weights = {
        key: _weight(key, tensor, stored, starts)
        for key, tensor in converted.items()
        if isinstance(tensor, _Rows)
    }
    plain = {key: _held(key, tensor) for key, tensor in converted.items() if key not in weights}
    # Some conversions take what they use out of the state, and others leave it as it is.
    is_consumed = converted is not state and len(state) < len(contents.names())
    kept = {id(tensor) for tensor in converted.values()}
    unused = [name for name, tensor in state.items() if is_consumed and id(tensor) not in kept]
    return Contents(weights, plain, unused)


def _weight(key: str, tensor: _Rows, stored: Sequence[Weight], starts: Sequence[int]) -> Weight:
    labels = tensor.labels.flatten(1)
    rows = labels[:, 0]
    first, last = (bisect.bisect(starts, int(label)) - 1 for label in rows.aminmax())
    used = [
        i for i in range(first, last + 1) if ((rows >= starts[i]) & (rows < starts[i + 1])).any()
    ]
    parts = [stored[index].parts[0] for index in used]
    all_rows = torch.cat([torch.arange(starts[i], starts[i + 1], device=CPU) for i in used])
    schemes = {stored[index].scheme for index in used}
    is_whole = len(used) == 1 and torch.equal(rows, all_rows)
    if len(schemes) > 1 or (labels != rows[:, None]).any() or not (is_whole or tensor.dim() == 2):
        raise Error(
            f"diffusers' conversion makes {key} in a way that quantized weights cannot follow"
        )
    return Weight(
        parts, schemes.pop(), None if is_whole else torch.searchsorted(all_rows, rows.contiguous())
    )


def _held(name: str, tensor: Tensor) -> Stored:
    """A copy is read, as the parts of a split tensor share memory."""
    return derive(name, lambda device: tensor.to(device, copy=True))
