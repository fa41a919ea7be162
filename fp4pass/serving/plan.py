"""The choice for each layer: checked when vLLM builds it, and logged once all are packed."""

import weakref
from collections.abc import Callable

import torch
from torch import nn
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.utils.torch_utils import set_default_torch_dtype

from fp4pass.kernels.errors import Error
from fp4pass.loading.sources import naming
from fp4pass.lowering import plan as plans
from fp4pass.lowering.targets import Target, arch_of
from fp4pass.options import Options
from fp4pass.preferences import Preferences
from fp4pass.report import Layer, Report
from fp4pass.serving import compiling, fusion
from fp4pass.state import QuantLayer

log = init_logger("vllm.fp4pass")  # vLLM shows only the loggers below its own


class Plan:
    """One worker's layers, on their way from vLLM's parameters to packed modules."""

    def __init__(self) -> None:
        config = self._config = get_current_vllm_config()
        offload = config.offload_config
        if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
            raise Error("--quantization fp4pass cannot offload weights to the CPU")
        self._preferences, fusions = _options(config.additional_config.get("fp4pass", {}))
        self._fuses = compiling.add_pass(config, fusions)
        self._fused_tokens: set[int] = set()  # up to which each kind of linear can be fused
        # Weak, because vLLM drops some layers that it has built, such as an unused vision tower.
        self._waiting: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._layers: list[Layer] = []
        self.skipped: list[tuple[str, str]] = []

    def expect(self, name: str, layer: nn.Module, weightless: QuantLayer, top_k: int = 1) -> None:
        """Raise if no kernel would serve `layer`, which will be packed like `weightless`."""
        device = torch.empty(0).device  # vLLM builds a model with its device as the default
        if device.type != "meta":
            self._choose(name, layer, weightless, top_k, device)
        self._waiting.add(layer)

    def pack(
        self, name: str, layer: nn.Module, build: Callable[[], QuantLayer], top_k: int = 1
    ) -> QuantLayer:
        """Give `layer` its packed module, in the layout that its kernels want."""
        if layer not in self._waiting:
            raise Error(f"{name} is packed already, and its weights cannot be reloaded")
        with naming(name):
            packed = layer.packed = build()
        device = packed.projections()[0].data.device
        self._layers += self._choose(name, layer, packed, top_k, device)
        self._waiting.remove(layer)
        if not self._waiting:
            self._publish(device)
        return packed

    def _choose(
        self, name: str, layer: nn.Module, packed: QuantLayer, top_k: int, device: torch.device
    ) -> list[Layer]:
        dtype, preferences = vars(layer)["params_dtype"], self._preferences
        target = Target.of(arch_of(device), device=device)
        packed.preferences = preferences.encode()
        # vLLM loads with a 16-bit default type, which a provider's trial call does not expect.
        with naming(name), set_default_torch_dtype(torch.float32):
            packed.set_layout(preferences.layout(packed.problems(dtype, top_k), target))
            choices = {p: preferences.choose(p, target) for p in packed.problems(dtype, top_k)}
        for problem, choice in choices.items():
            if problem.op == "linear" and (most := fusion.fused_tokens(problem, choice, target)):
                self._fused_tokens.add(most)
        return [Layer(name, p.op, p.format.name, choice) for p, choice in choices.items()]

    def _publish(self, device: torch.device) -> None:
        # vLLM keys its compiled graphs by this dictionary. They hold each layer's layout, which
        # changes with the providers that are installed.
        chosen = sorted({plans.encode(layer.choice) for layer in self._layers})
        self._config.additional_config["fp4pass_plans"] = chosen
        if self._fuses and self._fused_tokens:
            compiling.end_range_at(self._config, min(self._fused_tokens))
        report = Report(arch_of(device).name, self._layers, self.skipped)
        log.info_once("fp4pass: %s", str(report), scope="local")


def _options(given: object) -> tuple[Preferences, tuple[str, ...]]:
    if not isinstance(given, dict):
        raise Error(f"fp4pass in --additional-config must be an object, not {given!r}")
    options = {"batch_invariant": envs.VLLM_BATCH_INVARIANT or None, **given}
    preferences = Preferences.take(options)
    fusions = Options.parse({"fusions": options.pop("fusions", "all")}).fusions or ()
    if options:
        raise Error(
            f"unknown option {next(iter(options))!r} in --additional-config; "
            f"fp4pass takes {', '.join(vars(preferences))}, fusions"
        )
    return preferences, tuple(name for name in fusion.FUSIONS if name in fusions)
