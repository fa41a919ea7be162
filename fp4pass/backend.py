"""`torch.compile(model, backend="fp4pass")`: lower the graph, then hand it to a compiler."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import fx

from fp4pass import torch_private
from fp4pass.graph.inputs import CallInputs
from fp4pass.kernels.errors import Error
from fp4pass.lowering.targets import CPU, arch_of
from fp4pass.options import Options
from fp4pass.pipeline import run_pass
from fp4pass.recognise import Opened, TableSwitch, assert_in_graph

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
            given = {"mode": mode, **(options or {})}
            compiler = given.pop("compiler", "inductor")
            parsed = Options.parse(given)
            if compiler == "tensorrt":
                from fp4pass.tensorrt.compiler import CompiledGraph

                return CompiledGraph(module, parsed)
            if compiler != "inductor":
                raise Error(f"compiler must be inductor or tensorrt, not {compiler!r}")
            known = CallInputs(module, inputs)
            report = run_pass(module, parsed, known)
        except Error as error:
            return _raising(str(error))
        log.info("%s", report)
        settings = parsed.inductor
        if _lacks_e4m3(parsed, inputs):
            settings = torch_private.leaving_e4m3_to_aten(settings)
        assert_in_graph(module, {at: t for at, t in known.tables.items() if not t.is_cpu})
        opened = Opened(module)
        compiled = torch_private.compile_with_inductor(module, opened.arguments(inputs), settings)
        compiled = opened.taking_holders(compiled)
        if not known.tables:
            return compiled
        assert known.original is not None
        original, same = known.original, {"mode": mode, **(options or {})}
        return TableSwitch(
            known.tables,
            compiled,
            lambda: torch.compile(fx.GraphModule(module, original), backend=self, options=same),
        )

    def reset(self) -> None:
        """Called by `torch.compiler.reset()`."""
        torch_private.reset_cuda_graphs()


def _lacks_e4m3(options: Options, inputs: Sequence[Any]) -> bool:
    """Triton cannot compile a kernel that so much as moves E4M3 for a GPU without the type."""
    devices = {x.device for x in inputs if isinstance(x, torch.Tensor) and x.is_cuda}
    archs = [options.arch] if options.arch else map(arch_of, devices)
    return any(arch != CPU and not arch.has("fp8") for arch in archs)


def _raising(message: str) -> Callable[..., NoReturn]:
    """Dynamo wraps or suppresses an error from a backend, but not one from the graph it returns."""

    def graph(*args: Any) -> NoReturn:
        raise Error(message)

    return graph


backend = Backend()
