"""Adds an adapter to a model that has packed layers, or refuses and leaves the model as it was."""

import copy
import inspect
import logging
from collections.abc import Callable, Mapping
from typing import Any

from peft.mapping import PEFT_TYPE_TO_PREFIX_MAPPING
from peft.tuners.tuners_utils import _maybe_include_all_linear_layers
from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers
from torch import nn

from fp4pass.integrations.peft import refusals, stand_ins
from fp4pass.kernels.errors import Error
from fp4pass.state import QuantLayer

log = logging.getLogger("fp4pass")


def inject(
    original: Callable[..., None], tuner: Any, model: Any, *args: Any, **kwargs: Any
) -> None:
    """Run `original`, which is PEFT's `inject_adapter`, with stand-ins for the packed layers."""
    given = inspect.signature(original).bind(tuner, model, *args, **kwargs).arguments
    name = given["adapter_name"]
    config = tuner.peft_config[name]
    if any(issubclass(kind, QuantLayer) for kind in getattr(config, "_custom_modules", None) or ()):
        return original(tuner, model, *args, **kwargs)  # the caller has a layer of their own
    with stand_ins.standing_in(model):
        targets = _narrowed(model, config)
        resolved = _resolved(tuner, model, config, targets)
        try:
            refusals.check(model, resolved, _selector(tuner, resolved, given.get("state_dict")))
        except Error:
            _forget(tuner, model, name)
            raise
        config.target_modules = targets
        original(tuner, model, *args, **kwargs)
        if any(isinstance(module, stand_ins.Experts) for module in model.modules()):
            # PEFT shortens a long list to names like "up_proj", and reads those back as experts.
            config.target_modules = resolved.target_modules
    return None


def _narrowed(model: nn.Module, config: Any) -> Any:
    """The config's `target_modules`, with "all-linear" spelled out if it covers too much.

    A stored adapter is not narrowed, since it may have weights for what would be left out.
    """
    targets = config.target_modules
    if str(targets).lower() != "all-linear" or config.inference_mode:
        return targets
    spelled_out: Any = _maybe_include_all_linear_layers(copy.copy(config), model)
    linears = spelled_out.target_modules
    left_out = {
        name: reason
        for name, stand_in in refusals.packed_layers(model)
        if name in linears or isinstance(stand_in, stand_ins.Experts)
        if (reason := refusals.of_layer(model, name, stand_in))
    }
    if not left_out:
        return targets
    for reason in set(left_out.values()):
        first, *rest = (name for name in left_out if left_out[name] == reason)
        more = f" and {len(rest)} more" if rest else ""
        log.warning("fp4pass: all-linear leaves out %s%s: %s", first, more, reason)
    return linears - left_out.keys()


def _resolved(tuner: Any, model: nn.Module, config: Any, targets: Any) -> Any:
    """A copy of the config with the targets that PEFT is going to make of it."""
    config = copy.deepcopy(config)
    config.target_modules = copy.copy(targets)
    if hasattr(getattr(model, "config", None), "model_type"):
        convert_peft_config_for_transformers(config, model, None)
    config = tuner._prepare_adapter_config(config, tuner.get_model_config(model))
    return _maybe_include_all_linear_layers(config, model)


def _selector(tuner: Any, config: Any, state: Mapping[str, Any] | None) -> Callable[[str], bool]:
    """Whether a module is a target. If PEFT is given a state dict, it goes by the keys of that."""
    if state is None:
        return lambda name: bool(tuner._check_target_module_exists(config, name))
    marker = f".{PEFT_TYPE_TO_PREFIX_MAPPING[config.peft_type]}"
    names = {key.rpartition(marker)[0].removeprefix("_orig_mod.") for key in state}
    return lambda name: name.removeprefix("_orig_mod.") in names


def _forget(tuner: Any, model: Any, name: str) -> None:
    """Undo what PEFT and transformers note of an adapter before it is added."""
    del tuner.peft_config[name]
    if not tuner.peft_config:
        vars(model).pop("_hf_peft_config_loaded", None)
