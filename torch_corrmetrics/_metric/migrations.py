"""Every migration of stored data: the pickles and `state_dict`s of earlier releases.

| Format | Release | Difference from the next format |
| --- | --- | --- |
| 1 | 0.1.0 | No origins or fingerprints. `max_samples` does not count the rows that it drops. |
| 2 | 0.2.0 | A pickle holds all private attributes. The protocol "geomfum" has the settings of today's "default". |

`import torch_corrmetrics` installs the import hook below, so this module must not import torch.
"""

import importlib
import inspect
import sys
from collections.abc import Collection, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Self, get_args, get_type_hints

PACKAGE = "torch_corrmetrics"
_PLACEHOLDER = "_metric.migrations.Placeholder"

# Each class that a released pickle names in a module that no longer exists, and its replacement.
MOVED_CLASSES = {
    # 0.1.0 and 0.2.0
    "_metric.groups.GroupReference": "_distributed.process_groups.GroupReference",
    # 0.1.0
    "reconstruction.base.Freedom": _PLACEHOLDER,
    "reconstruction.recording.Split": _PLACEHOLDER,
    # 0.2.0
    "_metric.checkpoints.Origin": "_metric.state.CheckpointShard",
    "_metric.entries.Entry": _PLACEHOLDER,
    "_metric.entries.SharedResult": _PLACEHOLDER,
    "_metric.formulas.Formula": "_metric.composition.ComposedMetric",
    "correspondence._machinery.inputs.Input": _PLACEHOLDER,
    "correspondence._machinery.inputs.Needs": _PLACEHOLDER,
    "reconstruction._machinery.inputs.Reader": _PLACEHOLDER,
    "reconstruction._machinery.neighbors.NeighborDecoder": _PLACEHOLDER,
    "reconstruction._machinery.split.Split": _PLACEHOLDER,
}

# The attributes that the constructors of 0.1.0 and 0.2.0 derived from their options, besides placeholders.
_DERIVED_ATTRIBUTES = frozenset(
    """
    _TORCH_GREATER_EQUAL_2_1 _computed _device _dtype _dtype_convert _enable_grad _forward_cache _should_unsync _to_sync
    _added _columns _is_function _n_synced _origins _postfix _prefix _unequal higher_is_better process_group
    _described _keys _kept _method _needs_truth _optional_columns _reach _sources _used
    _is_prefixed _machinery _overrides _parts _query_overrides
    """.split()  # noqa: SIM905
)
# These too were derived by concrete metrics. A user's subclass of a base class may have set them itself.
_DECLARATIONS = frozenset(("required_inputs", "optional_inputs", "result_keys", "depends_on_order"))
# Attributes that look like options, but that the constructor of some metrics does not take.
_FIXED_OPTIONS = frozenset(("alignment", "center", "distance", "geodesics", "masked", "normalize"))


class Placeholder:
    """Holds the fields and attributes of a private class of an earlier release, until they are converted to options."""

    fields: tuple[Any, ...]
    lacking = None  # 0.2.0 pickled the method `Needs.lacking` as a cache key

    def __new__(cls, *fields: Any) -> Self:
        placeholder = super().__new__(cls)
        placeholder.fields = fields
        return placeholder


def add_removed_methods[T: type](evaluator_class: T) -> T:
    """Let pickle look up two methods of `CorrespondenceEvaluator`, which 0.2.0 stored as the keys of a cache."""
    for name in ("_plan", "_running"):
        setattr(evaluator_class, name, None)
    return evaluator_class


class MovedModuleFinder:
    """An import hook that provides the modules of `MOVED_CLASSES`, with those classes only."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if any(f"{PACKAGE}.{moved}".startswith(f"{name}.") for moved in MOVED_CLASSES):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for old_path, new_path in MOVED_CLASSES.items():
            old_module, _, old_name = f"{PACKAGE}.{old_path}".rpartition(".")
            new_module, _, new_name = f"{PACKAGE}.{new_path}".rpartition(".")
            if old_module == module.__name__:
                setattr(module, old_name, getattr(importlib.import_module(new_module), new_name))


def install_import_hook() -> None:
    """Let pickle import the moved modules. The hook comes last, so it never shadows a module that exists."""
    sys.meta_path.append(MovedModuleFinder())


# State dicts


def check_state_is_compatible(metric: Any, state: Mapping[str, Any], version: int) -> None:
    """Raise if the sums in a state of format `version` have another meaning in `metric`."""
    member = getattr(metric, "metrics", {}).get("dirichlet_energy") if "sums_dirichlet_energy" in state else None
    if version <= 2 and getattr(member, "laplacian", None) == "robust" and len(state["sums_dirichlet_energy"]):
        raise ValueError(
            f"This state has format {version}, in which the protocol 'geomfum' had another Dirichlet energy. "
            'Load it into `CorrespondenceEvaluator.from_protocol("default")`, which has the earlier settings.'
        )


def is_subset_resumable(metric: Any, state: Mapping[str, Any], version: int) -> bool:
    """Return whether a metric with `max_samples` can add rows to `state` and still draw a uniform subset."""
    if version > 1 or len(state.get("index", ())) or not len(state.get("priority", ())):
        return True
    columns = [name for name in metric._columns if len(state.get(name, ()))]
    return sum(map(len, state["priority"])) < metric._get_row_limit(columns)


# Pickles


def migrate_pickle(
    metric_class: type, package_class: type, old: dict[str, Any], inherited_attributes: Collection[str]
) -> dict[str, Any]:
    """Convert the `__dict__` that 0.1.0 or 0.2.0 pickled to the form of `pickling.create_pickle_state`.

    Args:
        metric_class: the pickled class, which may be a user's.
        package_class: its nearest base in this package, whose constructor receives the options.
        old: the pickled attributes.
        inherited_attributes: the attributes of torch and torchmetrics to keep.
    """
    version = 2 if "_origins" in old else 1
    option_names = _get_option_names(package_class)
    old_options = _extract_options(old, version)
    options = {name: value for name, value in old_options.items() if name in option_names}

    # The attributes `prefix` and `postfix` belong to a MetricCollection.
    dropped = {*_DERIVED_ATTRIBUTES, *old["_columns"], *option_names} - {"prefix", "postfix"}
    is_base_class = package_class.__name__.endswith("Metric")
    dropped |= set() if is_base_class else _DECLARATIONS | _FIXED_OPTIONS
    attributes = {
        name: value for name, value in old.items() if name not in dropped and not isinstance(value, Placeholder)
    }
    attributes["_modules"] = {
        name: module for name, module in old["_modules"].items() if name not in ("_entries", "_members")
    }
    declarations = {name: value for name, value in attributes.items() if name not in inherited_attributes}

    group = old["process_group"]
    is_reference = type(group).__name__ == "GroupReference"
    if not is_reference:
        attributes["process_group"] = group
    columns = {name: old[name] for name in old["_columns"]}
    parts = [part for parts in columns.values() for part in parts]
    # `torch.load(map_location=...)` moves the stored rows, but does not change `_device`.
    device = parts[0].device if parts and not old["compute_on_cpu"] else old["_device"]
    return {
        "options": options,
        "state": columns | {"state_format": version, "state_origins": old.get("_origins", [])},
        "attributes_before": declarations if metric_class is not package_class else {},
        "attributes": attributes,
        "device": device,
        "group_reference": tuple(group) if is_reference else None,
        "synced_shard_count": old["_n_synced"],
    }


def _get_option_names(package_class: Any) -> set[str]:
    """Return the constructor's parameters, including the keys of the `TypedDict` that annotates its `**kwargs`."""
    names = set()
    for name, parameter in inspect.signature(package_class.__init__).parameters.items():
        if parameter.kind == parameter.VAR_KEYWORD:
            (typed_dict,) = get_args(get_type_hints(package_class.__init__)[name])
            names |= typed_dict.__optional_keys__
        else:
            names.add(name)
    return names - {"process_group"}


def _extract_options(old: dict[str, Any], version: int) -> dict[str, Any]:
    """Return every value that may be an option of the pickled metric, under today's name, old defaults included."""
    options = {name: value for name, value in old.items() if not isinstance(value, Placeholder)}
    options["prefix"] = old.get("_prefix")
    options["postfix"] = old.get("_postfix")
    if version == 1:
        options["disconnected"] = "ignore"
    if "manifold" in old and "target" in old["_columns"]:
        _extract_reconstruction_options(old, version, options)
    if "_overrides" in old or "_keys" in old or "_sources" in old:
        _extract_evaluator_options(old, options)
    if old.get("distance") == "euclidean":  # now an error, since it has no effect
        options.pop("geodesics", None)
    return options


def _extract_reconstruction_options(old: dict[str, Any], version: int, options: dict[str, Any]) -> None:
    options |= old.get("alignment", {})
    for name in ("_reader", "_neighbors", "split"):
        if isinstance(old.get(name), Placeholder):
            options |= vars(old[name])
    if isinstance(old.get("freedom"), Placeholder):
        options |= {f"allow_{name}": getattr(old["freedom"], name) for name in ("rotation", "reflection", "scaling")}
    if "kind" in options:
        options["split"] = options["kind"]
    is_circular = old["manifold"] == "circular"
    if version == 1 and is_circular:  # angles of any magnitude were radians
        options["unit"] = "radians"
        is_decoder = "split" in old and "freedom" not in old  # for which a single column is a feature
        has_angles = "angles" in old["_columns"] or any(part.shape[1] == 1 for part in old["embedding"])
        if has_angles and not is_decoder:
            options["embedding_unit"] = "radians"

    # Options that had no effect are now errors.
    unused = ["allow_scaling" if is_circular else "center"]
    if options.get("split") != "random":
        unused.append("random_state")
    if old.get("decoder") == "linear":
        unused += ["k", "metric"]
    for name in unused:
        options.pop(name, None)


def _extract_evaluator_options(old: dict[str, Any], options: dict[str, Any]) -> None:
    # An evaluator prefixes the keys of a member's dict with the member's name, unless `metrics` was a list.
    if "_keys" in old:  # the CorrespondenceEvaluator of 0.1.0
        members = dict(zip(old["_keys"], old["_modules"]["_members"], strict=True))
        is_list = any(
            key == result_key and members[name].key is None
            for name, keys in old["_keys"].items()
            for key, result_key in keys.items()
        )
    else:
        members = old["metrics"]
        is_list = not old.get("_is_prefixed", True) or any(
            key == result_key for result_key, (_, key) in old.get("_sources", {}).items()
        )
    options["metrics"] = list(members.values()) if is_list else members
    options |= old.get("_query_overrides", {})
    options.pop("disconnected", None)  # an option of the members
    for name in ("metric", "metric_low"):
        if name not in old.get("_overrides", ()):
            options.pop(name, None)
