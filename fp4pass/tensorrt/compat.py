"""Loads TensorRT and Torch-TensorRT, and hides the differences between their releases."""

import contextlib
import functools
import importlib
import importlib.metadata
import importlib.util
import logging
import sys
from collections.abc import Callable, Iterator
from typing import Any, cast
from unittest import mock

import torch
from torch import fx

from fp4pass.kernels.errors import Error

# The two TensorRTs. Each name is that of a distribution and of the extra that installs it.
PLAIN = "tensorrt"
RTX = "tensorrt-rtx"
# What those extras install. The messages name the packages, as `fp4pass` on PyPI is not ours.
INSTALL = {
    PLAIN: "pip install 'torch-tensorrt>=2.11'",
    RTX: "pip install 'torch-tensorrt-rtx>=2.11' 'tensorrt-rtx>=1.5'",
}


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def installed_flavour() -> str:
    """The TensorRT that the installed Torch-TensorRT was built for."""
    for flavour in (RTX, PLAIN):
        if _version(f"torch-{flavour}"):
            return flavour
    raise Error(
        f"TensorRT is not installed: {INSTALL[RTX]} for RTX GPUs, "
        f"or {INSTALL[PLAIN]} for data-centre GPUs"
    )


def versions(flavour: str) -> dict[str, str]:
    found = {name: _version(name) for name in ("fp4pass", "torch", f"torch-{flavour}")}
    found[flavour] = tensorrt(flavour).__version__
    return {name: version for name, version in found.items() if version}


@functools.cache
def tensorrt(flavour: str | None = None) -> Any:
    """TensorRT's own module, which is all that running an engine needs."""
    flavour = flavour or installed_flavour()
    try:
        return importlib.import_module(flavour.replace("-", "_"))
    except (ImportError, OSError) as error:
        raise Error(f"{flavour} cannot be imported ({error}); {INSTALL[flavour]}") from error


@functools.cache
def torch_tensorrt() -> Any:
    """The `torch_tensorrt.dynamo` package, with or without a GPU."""
    flavour = installed_flavour()
    trt = tensorrt(flavour)
    if flavour == RTX:
        # These wheels ship `plugin` without its bindings, and looking inside it raises.
        sys.modules.setdefault("tensorrt.plugin", None)  # type: ignore[arg-type]
    if not hasattr(trt, "IAlgorithmSelector"):
        trt.IAlgorithmSelector = object  # removed, but still named in type hints
    try:
        with _answering_device_queries(), _quiet():
            return importlib.import_module("torch_tensorrt.dynamo")
    except (ImportError, OSError) as error:
        raise Error(
            f"torch-{flavour} {_version(f'torch-{flavour}')} does not load beside torch "
            f"{torch.__version__} and {flavour} {trt.__version__}: {error}"
        ) from error


@contextlib.contextmanager
def _answering_device_queries() -> Iterator[None]:
    """Fake a GPU's answers on a machine without one.

    Torch-TensorRT asks for a GPU while it is imported, only to tell whether it is a Jetson.
    """
    with contextlib.ExitStack() as stack:
        if not torch.cuda.is_available():
            stack.enter_context(mock.patch("torch.cuda.get_device_capability", lambda *_: (0, 0)))
            stack.enter_context(mock.patch("torch.cuda.current_device", lambda: 0))
        yield


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silence its import, which logs errors about unused plugins and diverts warnings."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with mock.patch("logging.captureWarnings"):
            yield
    finally:
        logging.disable(before)


def has_attention_layers() -> bool:
    """Whether the builder has attention with lengths, and a KV cache that is updated in place."""
    network = tensorrt().INetworkDefinition
    return hasattr(network, "add_attention_v2") and hasattr(network, "add_kv_cache_update")


def settings() -> Any:
    kind = torch_tensorrt().CompilationSettings
    # Later releases always keep the graph's types, and have no such setting.
    typed = {"use_explicit_typing": True} if hasattr(kind, "use_explicit_typing") else {}
    with _answering_device_queries():
        return kind(use_fp32_acc=True, **typed)


def simplify(module: fx.GraphModule) -> fx.GraphModule:
    """Torch-TensorRT's passes, such as constant folding."""
    handler = logging.NullHandler()  # else their use of the root logger would configure it
    logging.root.addHandler(handler)
    try:
        return cast(fx.GraphModule, torch_tensorrt().lowering.post_lowering(module, settings()))
    finally:
        logging.root.removeHandler(handler)


def converter_for(node: fx.Node) -> Callable[..., Any] | None:
    """The registered converter, as a function of (context, target, args, kwargs, name), or None.

    A converter whose result's size depends on the data counts as none, since outputs are allocated
    before a run.
    """
    found = torch_tensorrt().conversion.DYNAMO_CONVERTERS.get(node)
    if found is None or found[2].get("requires_output_allocator"):
        return None
    converter: Callable[..., Any] = found[0]
    if found[1].name == "LEGACY":
        return lambda context, *rest: converter(context.net, *rest)
    return converter


def as_tensorrt(context: Any, value: Any, name: str) -> Any:
    return torch_tensorrt().conversion.converter_utils.get_trt_tensor(context, value, name)
