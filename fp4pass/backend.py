"""`torch.compile(model, backend="fp4pass")`: lower the graph, then hand it to Inductor."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from torch import fx

from fp4pass import internals
from fp4pass.graph import lower
from fp4pass.kernels.errors import Error
from fp4pass.options import Options

log = logging.getLogger("fp4pass")


class Backend:
    __name__ = "fp4pass"

    def __call__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        try:
            parsed = Options.parse({"mode": mode, **(options or {})})
            report = lower(module, parsed)
        except Error as error:
            return _raising(str(error))
        log.info("%s", report)
        return internals.compile_with_inductor(module, inputs, parsed.inductor)

    def reset(self) -> None:
        """Called by `torch.compiler.reset()`."""
        internals.reset_cuda_graphs()


def _raising(message: str) -> Callable[..., NoReturn]:
    """Dynamo wraps or suppresses an error from a backend, but not one from the graph it returns."""

    def graph(*args: Any) -> NoReturn:
        raise Error(message)

    return graph


backend = Backend()
