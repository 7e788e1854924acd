"""Isolates a metric's arithmetic from the global modes that a training loop enables."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

import torch

# `torch.compiler.disable(_call_without_modes)`, created on first use. The compiler warns about `functools.cache`.
_call_without_compiler: Callable[..., Any] | None = None


def disable_torch_modes[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Run `function` without gradients, autocast, inference mode, a default device or `torch.compile`."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        global _call_without_compiler
        # Importing the compiler takes a second, and nothing is compiled before something else has imported it.
        if "torch._dynamo" not in sys.modules:
            return _call_without_modes(function, args, kwargs)
        if _call_without_compiler is None:
            _call_without_compiler = torch.compiler.disable(_call_without_modes)
        return _call_without_compiler(function, args, kwargs)

    return wrapper


def _call_without_modes[R](function: Callable[..., R], args: tuple[Any, ...], kwargs: dict[str, Any]) -> R:
    with ExitStack() as modes:
        if torch.is_inference_mode_enabled():  # neither gloo nor a later caller can write to an inference tensor
            modes.enter_context(torch.inference_mode(False))
        modes.enter_context(torch.no_grad())
        if torch.overrides.has_torch_function_unary(None):  # a mode is active, such as that of `set_default_device`
            modes.enter_context(torch.device("cpu"))
        for device_type in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device_type):
                modes.enter_context(torch.autocast(device_type, enabled=False))
        return function(*args, **kwargs)
