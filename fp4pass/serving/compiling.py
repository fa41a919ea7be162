"""Puts the plugin's fusions among the passes that vLLM gives to Inductor."""

import inspect
from collections.abc import Sequence
from typing import Any

from torch import fx
from vllm.compilation.passes.inductor_pass import InductorPass, get_pass_context
from vllm.config import CompilationMode
from vllm.logger import init_logger
from vllm.platforms import current_platform

from fp4pass.serving import fusion

log = init_logger("vllm.fp4pass")


class FusionPass(InductorPass):
    """vLLM has room for one pass, so this runs the one that the user may have given first."""

    def __init__(self, fusions: Sequence[str], earlier: InductorPass | None) -> None:
        self.fusions, self.earlier = fusions, earlier

    def __call__(self, graph: fx.Graph) -> None:
        tokens = get_pass_context().compile_range
        if self.earlier and self.earlier.is_applicable_for_range(tokens):
            self.earlier(graph)
        assert graph.owning_module is not None
        if fusion.fuse(graph.owning_module, tokens.end, self.fusions):
            log.info_once("fp4pass: fused linears for %d to %d tokens", tokens.start, tokens.end)

    def uuid(self) -> str:
        """Its part in the key of compiled graphs."""
        source = self.hash_source(self, inspect.getsource(fusion))
        earlier = self.earlier and self.earlier.uuid()
        key: str = self.hash_dict({"source": source, "fusions": self.fusions, "earlier": earlier})
        return key


def add_pass(config: Any, fusions: Sequence[str]) -> bool:
    """Whether vLLM will run the pass. A model copies the passes once it has made its layers.

    One of the transformers backend does so before, which is too early for a plugin.
    """
    is_compiled = config.compilation_config.mode == CompilationMode.VLLM_COMPILE
    if not fusions or not is_compiled or config.model_config.using_transformers_backend():
        return False
    settings, key = config.compilation_config.inductor_compile_config, current_platform.pass_key
    settings[key] = FusionPass(fusions, settings.get(key))
    return True


def end_range_at(config: Any, tokens: int) -> None:
    """Have vLLM compile a graph of its own for up to this many tokens."""
    ends = config.compilation_config.compile_ranges_endpoints
    if tokens < max(ends):
        config.compilation_config.compile_ranges_endpoints = sorted({tokens, *ends})
