"""Pickles and copies a metric as its public class, its options and its versioned state.

Loading runs the constructor of the package's class again, so the package's private attributes and modules may change
between releases. The constructor of a user's subclass is not run. Its attributes are stored, as pickle always does.
"""

import inspect
from collections.abc import Callable
from copy import copy
from functools import cached_property, wraps
from types import NoneType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from torch_corrmetrics._distributed import process_groups
from torch_corrmetrics._distributed.process_groups import GroupReference
from torch_corrmetrics._metric import migrations, state

if TYPE_CHECKING:
    from torch_corrmetrics._metric.base import TableMetric

# The attributes of `torch.nn.Module` and `torchmetrics.Metric` that change after construction. The registry of state
# names is among them because a pickled wrapper, such as `Running`, has an attribute for each name.
INHERITED_ATTRIBUTES = frozenset(vars(torch.nn.Module())) | {
    *("_defaults", "_reductions", "_persistent"),
    *("_update_count", "_is_synced", "_cache"),
}


class Construction(NamedTuple):
    """The outermost call of a constructor of this package, and the metric's attributes around that call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    attributes_before: dict[str, Any]  # set by a user's subclass before `super().__init__`
    attributes_after: dict[str, Any]
    submodule_names: frozenset[str]


def is_package_object(value: Any) -> bool:
    """Return whether a class or function is defined in this package, rather than by a user."""
    return str(value.__module__).startswith("torch_corrmetrics.")


def record_construction(constructor: Callable[..., None]) -> Callable[..., None]:
    """Wrap an `__init__` so that its outermost call sets `metric._construction`."""

    @wraps(constructor)
    def construct(metric: Any, /, *args: Any, **kwargs: Any) -> None:
        attributes = vars(metric)
        if "_construction" in attributes:
            constructor(metric, *args, **kwargs)
            return
        attributes_before = dict(attributes)
        attributes["_construction"] = None
        constructor(metric, *args, **kwargs)
        attributes["_construction"] = Construction(
            tuple(map(_copy_container, args)),
            {name: _copy_container(value) for name, value in kwargs.items()},
            attributes_before,
            dict(attributes),
            frozenset(metric._modules),
        )

    return construct


def create_pickle_state(metric: "TableMetric") -> dict[str, Any]:
    """Return what a pickle holds besides the class. It refers to no private class or module of this package."""
    construction = metric._construction
    options = _bind_options(_get_package_class(metric), construction)
    options.pop("process_group", None)
    options["prefix"] = metric._prefix  # `clone` may have changed these
    options["postfix"] = metric._postfix
    attributes = {name: value for name, value in vars(metric).items() if _is_stored_attribute(metric, name, value)}
    attributes["_modules"] = {
        name: module for name, module in metric._modules.items() if name not in construction.submodule_names
    }
    group = process_groups.create_reference(metric.process_group)
    if not isinstance(group, GroupReference):
        attributes["process_group"] = group
    return {
        "options": options,
        "state": state.save_state(metric, metric._origins),
        "attributes_before": construction.attributes_before,
        "attributes": attributes,
        "device": torch.empty(0, device=metric.device),  # a tensor, so that it follows `torch.load(map_location=...)`
        "group_reference": tuple(group) if isinstance(group, GroupReference) else None,
        "synced_shard_count": metric._synced_shard_count,
    }


def restore_pickle_state(metric: "TableMetric", pickled: dict[str, Any]) -> None:
    """Initialize an empty `metric` from the result of `create_pickle_state`, or from a pickle of an earlier release."""
    package_class = _get_package_class(metric)
    if "_columns" in pickled:
        pickled = migrations.migrate_pickle(type(metric), package_class, pickled, INHERITED_ATTRIBUTES)
    vars(metric).update(pickled["attributes_before"])
    package_class.__init__(metric, **pickled["options"])
    attributes = dict(pickled["attributes"])
    attributes["_modules"] = metric._modules | dict(attributes["_modules"])
    vars(metric).update(attributes)
    device = pickled["device"]
    metric._device = device.device if isinstance(device, torch.Tensor) else device
    if pickled["group_reference"] is not None:
        metric.process_group = GroupReference(*pickled["group_reference"])
    state.load_state(metric, pickled["state"])
    metric._update_count = attributes["_update_count"]
    metric._synced_shard_count = pickled["synced_shard_count"]


def _get_package_class(metric: "TableMetric") -> Any:
    return next(filter(is_package_object, type(metric).__mro__))


def _copy_container(value: Any) -> Any:
    """The caller may modify a list or dict of options after the constructor returns."""
    return copy(value) if isinstance(value, list | dict) else value


def _bind_options(package_class: Any, construction: Construction) -> dict[str, Any]:
    """Return the constructor's arguments by name, with its defaults, which a later release may change."""
    _, *parameters = inspect.signature(package_class.__init__).parameters.values()
    defaults = {
        parameter.name: parameter.default
        for parameter in parameters
        if isinstance(parameter.default, str | int | float | NoneType)
    }
    positional = {parameter.name: value for parameter, value in zip(parameters, construction.args, strict=False)}
    return defaults | positional | construction.kwargs


def _is_stored_attribute(metric: "TableMetric", name: str, value: Any) -> bool:
    """Return whether an attribute is neither part of the state, nor recreated by the package's constructor."""
    if name in INHERITED_ATTRIBUTES:
        return True
    if name in metric._columns or name in ("update", "compute", "process_group"):
        return False
    descriptor = getattr(type(metric), name, None)
    if isinstance(descriptor, cached_property) and is_package_object(descriptor.func):
        return False
    construction = metric._construction
    if name not in construction.attributes_after:
        return True
    is_users_own = name in construction.attributes_before or not name.startswith("_")
    return is_users_own and value is not construction.attributes_after[name]
