"""Brings a model's final norm and its `lm_head` into one graph, so that they can be fused.

They are in different modules, with the model's own code between them. In a decode step that code
usually does nothing, which a trial pass shows. The norm can then wait until the head is called.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from fp4pass import torch_private

Code = Callable[[nn.Module, nn.Module, Tensor], Tensor]


def head_forward(norm: nn.Module, head: nn.Module, x: Tensor) -> Any:
    return head(norm(x))


class _Call(NamedTuple):
    module: nn.Module
    x: Tensor | None  # if it was the only argument
    result: Any
    writes: int  # to the result, when it was returned


class Head:
    """Once the two are joined, a pass that sets `code` has them run by it."""

    def __init__(self) -> None:
        self.code: Code | None = None
        self.is_joined = False

    @contextlib.contextmanager
    def joining(self, shadow: Any) -> Iterator[None]:
        """Watch a decode step, and join the two if the head is given just what the norm returns."""
        head, calls = shadow.get_output_embeddings(), []

        def note(module: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
            is_simple = not kwargs and len(args) == 1 and isinstance(args[0], Tensor)
            x = args[0] if is_simple else None
            calls.append(_Call(module, x, result, torch_private.write_count(result)))

        places = list(_outside_layers(shadow, head))
        with contextlib.ExitStack() as hooks:
            for _, _, module in places:
                hooks.enter_context(module.register_forward_hook(note, with_kwargs=True))
            yield
        modules = [call.module for call in calls]
        if modules[1:][-1:] != [head] or not _feeds(*calls[-2:]):
            return
        norm = modules[-2]
        if modules.count(norm) == modules.count(head) == 1:
            forwards: dict[nn.Module, Any] = {
                norm: functools.partial(self._run_norm, norm),
                head: functools.partial(self._run_head, norm, head),
            }
            for parent, name, module in (place for place in places if place[2] in forwards):
                torch_private.children(parent)[name] = stand_in = copy.copy(module)
                stand_in.forward = forwards[module]
            self.is_joined = True

    def _run_norm(self, norm: nn.Module, x: Tensor) -> Any:
        return x if self.code else norm(x)

    def _run_head(self, norm: nn.Module, head: nn.Module, x: Tensor) -> Any:
        return self.code(norm, head, x) if self.code else head(x)


def _outside_layers(parent: nn.Module, head: Any) -> Iterator[tuple[nn.Module, str, nn.Module]]:
    """The head, and the modules without children that are in no list, with parent and name."""
    for name, child in parent.named_children():
        if child is head or not list(child.children()):
            yield parent, name, child
        elif not isinstance(child, nn.ModuleList):
            yield from _outside_layers(child, head)


def _feeds(norm: _Call, head: _Call) -> bool:
    """Whether the head read the norm's result untouched, and could take the norm's input too."""
    if norm.x is None or head.x is None or not isinstance(norm.result, Tensor):
        return False
    layouts = {(t.shape, t.dtype, t.is_contiguous()) for t in (norm.x, norm.result, head.x)}
    is_same = head.x.data_ptr() == norm.result.data_ptr() and head.x.is_contiguous()
    return len(layouts) == 1 and is_same and torch_private.write_count(head.x) == norm.writes
