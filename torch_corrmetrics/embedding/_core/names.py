"""Looking up the exported embedding metrics by name, and the options of each."""

import inspect
import statistics
from functools import cache
from importlib import import_module
from typing import Any

from torch_corrmetrics._exports import get_metric_class_names, to_snake_case
from torch_corrmetrics.embedding._core.base import EmbeddingMetric


@cache
def get_metric_classes() -> dict[str, type[EmbeddingMetric]]:
    """Return the exported metric classes, keyed by the names of their functions."""
    package = import_module("torch_corrmetrics")
    return {to_snake_case(name): getattr(package, name) for name in get_metric_class_names("embedding")}


@cache
def get_option_defaults(metric_class: type) -> dict[str, Any]:
    """Return the default of each option of a metric, except the options that every embedding metric takes."""
    defaults = {}
    for base in reversed(metric_class.__mro__):
        if base in EmbeddingMetric.__mro__ or "__init__" not in vars(base):
            continue
        for name, parameter in inspect.signature(vars(base)["__init__"]).parameters.items():
            if name != "self" and parameter.kind != parameter.VAR_KEYWORD:
                defaults[name] = parameter.default
    return defaults


def get_option_names(metric_class: type) -> frozenset[str]:
    """Return the keys of `get_option_defaults`."""
    return frozenset(get_option_defaults(metric_class))


@cache
def get_member_option_defaults() -> dict[str, Any]:
    """Return every option of any exported metric, with its most common default."""
    defaults: dict[str, list[Any]] = {}
    for metric_class in get_metric_classes().values():
        for name, default in get_option_defaults(metric_class).items():
            defaults.setdefault(name, []).append(default)
    return {name: statistics.mode(values) for name, values in defaults.items()}
