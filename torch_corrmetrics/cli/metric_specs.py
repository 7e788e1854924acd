"""The parser of `--metrics NAME:a=1:b=2`. The names come from the package's exports, so this needs no torch."""

import difflib
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from torch_corrmetrics._exports import get_metric_class_names, to_snake_case

CONSTANTS = {"none": None, "null": None, "true": True, "false": False}
# A positional argument that may be a list of metrics rather than a file.
METRIC_ARGUMENT = re.compile(r"(?:[\w-]++(?::[\w-]+=[^:,]*+)*+,?)++")


class MetricSpec(NamedTuple):
    """One entry of `--metrics`."""

    key: str  # of its score: the text as typed if it has options, otherwise `name`
    name: str  # in snake case
    options: Mapping[str, Any]

    def create_metric[M](self, metric_class: Callable[..., M], defaults: Mapping[str, Any]) -> M:
        """Construct the metric from `defaults`, overridden by this entry's options."""
        try:
            return metric_class(**{**defaults, **self.options})
        except (TypeError, ValueError) as error:
            raise ValueError(f"--metrics {self.key}: {error}") from None


def create_default_specs(names: Iterable[str]) -> list[MetricSpec]:
    """Return an entry without options for each name."""
    return [MetricSpec(name, name, {}) for name in names]


def get_class_names(family: str) -> dict[str, str]:
    """Return the class name of each metric that has scalar scores, by its name on the command line."""
    return {to_snake_case(name): name for name in get_metric_class_names(family) if not name.endswith("Curve")}


def parse_metric_specs(values: Iterable[str]) -> list[MetricSpec]:
    """Parse the values of `--metrics`, each of which may list several entries between commas or spaces."""
    specs = map(_parse_spec, " ".join(values).replace(",", " ").split())
    return list({spec.key: spec for spec in specs}.values())


def check_metric_names(specs: Iterable[MetricSpec], known_names: Collection[str]) -> None:
    """Raise for an unknown metric, and suggest the closest known name."""
    for spec in specs:
        if spec.name not in known_names:
            close_names = difflib.get_close_matches(spec.name, known_names, n=1)
            suggestion = f"Did you mean {close_names[0]}?" if close_names else ""
            raise ValueError(f"--metrics takes {', '.join(known_names)}, but got {spec.name!r}. {suggestion}")


def split_files_and_metrics(
    family: str, arguments: list[str], metric_values: list[str] | None
) -> tuple[list[str], list[MetricSpec]]:
    """Separate the files from the metrics: in `--metrics a b`, the parser treats b as a positional argument."""
    files = []
    values = list(metric_values or ())
    for argument in arguments:
        if metric_values and METRIC_ARGUMENT.fullmatch(argument) and not _is_input_path(argument):
            values.append(argument)
        else:
            files.append(argument)
    specs = parse_metric_specs(values)
    check_metric_names(specs, ["all", *get_class_names(family)])
    for spec in specs:
        if spec.name == "all" and spec.options:
            raise ValueError(f"--metrics all takes no options, but got {spec.key!r}. Name the metric that takes them.")
    return files, specs


def _is_input_path(argument: str) -> bool:
    """Whether the argument is a file or a dataset directory. A directory that is named like a metric is not."""
    if os.path.isdir(argument):
        return any(name.endswith(".parquet") or "=" in name for name in os.listdir(argument))
    return os.path.isfile(argument)


def _parse_spec(text: str) -> MetricSpec:
    raw_name, *assignments = text.split(":")
    name = raw_name.replace("-", "_").lower()
    options = {}
    for assignment in assignments:
        raw_option, _, value = assignment.partition("=")
        option = raw_option.replace("-", "_").lower()
        if not (option.isidentifier() and value) or option.startswith("_"):
            raise ValueError(f"--metrics takes options as NAME:a=1:b=2, but {text!r} contains {assignment!r}.")
        if option in options:
            raise ValueError(f"--metrics {text} sets `{option}` twice.")
        options[option] = _parse_value(value)
    if options.get("average", "") is None:
        raise ValueError(f"--metrics {text} would give a vector, but the command reports scalar scores.")
    if unsupported := options.keys() & {"prefix", "postfix"}:
        raise ValueError(f"--metrics {text} cannot set `{min(unsupported)}`: the key of a score is the text as typed.")
    return MetricSpec(text if options else name, name, options)


def _parse_value(text: str) -> Any:
    if text.lower() in CONSTANTS:
        return CONSTANTS[text.lower()]
    for number_type in (int, float):
        with suppress(ValueError):
            return number_type(text)
    return text
