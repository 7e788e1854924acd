"""The implementation of `corrmetrics table`."""

import json
import math
import os
import statistics
import warnings
from collections.abc import Collection, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch_corrmetrics
from torch_corrmetrics._exports import FAMILIES
from torch_corrmetrics.cli.metric_specs import get_class_names, parse_metric_specs
from torch_corrmetrics.cli.outputs import OutputFiles
from torch_corrmetrics.cli.report import OPTIMAL_VALUES, Direction
from torch_corrmetrics.cli.table_writers import Column, NumberFormats, format_markdown, write_table
from torch_corrmetrics.correspondence.protocols import PROTOCOLS
from torch_corrmetrics.io.errors import format_names, translate_read_errors
from torch_corrmetrics.io.text import MISSING_VALUES, read_text, split_rows

DEFAULT_METHOD = "Ours"  # of a run whose only method has no name
ABSENT_CELLS = {*MISSING_VALUES, "-", "--", "–", "—"}


class Cell(NamedTuple):
    """The coordinates of one value in the table."""

    method: str
    dataset: str
    key: str


def merge_runs(
    run_arguments: Sequence[str],
    metric_values: Sequence[str],
    published_paths: Sequence[Path],
    formats: NumberFormats,
    output_path: Path | None,
) -> None:
    """Write or print a table with one row per method and one column group per dataset."""
    runs = [_parse_run_argument(argument) for argument in run_arguments]
    outputs = OutputFiles({"--output": output_path})
    outputs.check_writable()
    outputs.check_not_inputs([*(path for _, path in runs), *published_paths])

    measured: dict[Cell, float] = {}
    for name, path in runs:
        _merge_cells(measured, _read_run(name, path), path)
    keys = _select_keys(list(dict.fromkeys(cell.key for cell in measured)), metric_values)
    formats.check_keys(keys)
    measured = {cell: value * formats.get_scale(cell.key) for cell, value in measured.items()}
    datasets = list(dict.fromkeys(cell.dataset for cell in measured))
    available_columns = {(cell.dataset, cell.key) for cell in measured}
    column_ids = [(dataset, key) for dataset in datasets for key in keys if (dataset, key) in available_columns]

    cells: dict[Cell, float] = {}
    for path in published_paths:
        published = _read_published(path, column_ids, available_columns)
        _warn_of_scale_mismatch(published, measured, path)
        _merge_cells(cells, published, path)
    _merge_cells(cells, measured, "the runs")  # so published rows come first, as in a paper
    methods = list(dict.fromkeys(cell.method for cell in cells))
    columns = []
    for dataset, key in column_ids:
        values = [cells.get(Cell(method, dataset, key), math.nan) for method in methods]
        columns.append(
            Column(dataset, key, _find_direction(key), values, formats.get_scale(key), formats.get_digits(key))
        )
    if output_path is None:
        print(format_markdown(methods, columns))
    else:
        notes = {"runs": ", ".join(run_arguments)}
        outputs.write({"--output": partial(write_table, methods, columns, notes)})


def _parse_run_argument(argument: str) -> tuple[str, Path]:
    """Split `NAME=PATH`. Both may contain "=", so the path is the longest suffix that exists."""
    if os.path.isfile(argument):
        return Path(argument).stem, Path(argument)
    for offset, character in enumerate(argument):
        path = Path(os.path.expanduser(argument[offset + 1 :]))
        if character == "=" and offset and os.path.isfile(path):
            return argument[:offset], path
    raise ValueError(f"Expected NAME=RUN.json, but got {argument!r}, which names no existing file.")


def _read_run(name: str, path: Path) -> dict[Cell, float]:
    """Read the output of `--json`, which is `{key: value}` or `{method: {key: value}}`."""
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"Cannot read {path}: it is not JSON ({error}). Save a run with --json.") from None
    dataset = name
    if isinstance(content, dict) and not any(isinstance(scores, dict) for scores in content.values()):
        dataset, _, method = name.partition(":")
        content = {method or DEFAULT_METHOD: content}
    if not (isinstance(content, dict) and all(map(_is_score_dict, content.values()))):
        raise ValueError(
            f"Cannot read {path}: expected {{key: number}} or {{method: {{key: number}}}}, as from --json."
        )
    return {
        Cell(method, dataset, key): math.nan if value is None else float(value)
        for method, scores in content.items()
        for key, value in scores.items()
    }


def _is_score_dict(scores: Any) -> bool:
    return (
        isinstance(scores, dict)
        and bool(scores)
        and all(isinstance(value, int | float | None) for value in scores.values())
    )


def _merge_cells(cells: dict[Cell, float], new_cells: dict[Cell, float], source: str | Path) -> None:
    for cell, value in new_cells.items():
        if not math.isnan(cells.get(cell, math.nan)):
            if math.isnan(value):
                continue
            raise ValueError(
                f"The method {cell.method!r} has a second value of {cell.dataset}/{cell.key}, in {source}. "
                "Give each method its own name: NAME:METHOD=RUN.json names the only method of a run."
            )
        cells[cell] = value


def _select_keys(available_keys: list[str], metric_values: Sequence[str]) -> list[str]:
    if not metric_values:
        return [key for key in available_keys if "/" not in key and not key.endswith("_standard_error")]
    keys = []
    for text in " ".join(metric_values).replace(",", " ").split():
        key = text if text in available_keys else parse_metric_specs([text])[0].key
        if key not in available_keys:
            raise ValueError(f"--metrics names {text!r}, but the runs have only {format_names(available_keys, 30)}.")
        keys.append(key)
    return list(dict.fromkeys(keys))


def _read_published(
    path: Path, column_ids: Sequence[tuple[str, str]], available_columns: Collection[tuple[str, str]]
) -> dict[Cell, float]:
    """Read a CSV whose first column is the method, and whose other headings are `DATASET/KEY`.

    `DATASET` alone suffices if the table has one column for that dataset.
    """
    columns_by_heading = {f"{dataset}/{key}": (dataset, key) for dataset, key in available_columns}
    datasets = [dataset for dataset, _ in column_ids]
    columns_by_heading |= {dataset: (dataset, key) for dataset, key in column_ids if datasets.count(dataset) == 1}
    cells: dict[Cell, float] = {}
    with translate_read_errors(path):
        rows, _ = split_rows(read_text(path)[0], separators="\t;,")
        header, *body = [[text.strip() for text in row] for row in rows if any(row)]
        if len(header) < 2 or not body:
            raise ValueError("expected a header such as method,DATASET/KEY, followed by one row per method")
        if header[0] in columns_by_heading or not all(row[0] for row in body):
            raise ValueError("its first column must contain the name of each method")
        for heading in header[1:]:
            if heading not in columns_by_heading:
                headings = [f"{dataset}/{key}" for dataset, key in column_ids]
                raise ValueError(f"its column {heading!r} is not in the runs, which have {format_names(headings, 30)}")
        for method, *texts in body:
            if len(texts) != len(header) - 1:
                raise ValueError(f"its header has {len(header)} fields, but the row of {method} has {len(texts) + 1}")
            for heading, text in zip(header[1:], texts, strict=True):
                cell = Cell(method, *columns_by_heading[heading])
                if cell in cells:
                    raise ValueError(f"it has two values of {heading} for {method}")
                cells[cell] = _parse_published_value(text, method, heading)
    return cells


def _parse_published_value(text: str, method: str, heading: str) -> float:
    try:
        return math.nan if text in ABSENT_CELLS else float(text)
    except ValueError:
        raise ValueError(
            f"{heading} of {method} is {text!r}, but must be a number with a decimal point, or empty"
        ) from None


def _warn_of_scale_mismatch(published: dict[Cell, float], measured: dict[Cell, float], path: Path) -> None:
    """Warn if the published values of a score are about 100 times larger or smaller than the measured ones."""
    for key in dict.fromkeys(cell.key for cell in published):
        published_values = [value for cell, value in published.items() if cell.key == key and value > 0]
        measured_values = [value for cell, value in measured.items() if cell.key == key and value > 0]
        if published_values and measured_values:
            ratio = statistics.median(published_values) / statistics.median(measured_values)
            if not 1 / 30 < ratio < 30:
                warnings.warn(
                    f"The values of {key} in {path} are {ratio:.3g} times those of the runs. Published values are "
                    "printed as they are, and --scale multiplies only the runs.",
                    stacklevel=2,
                )


def _find_direction(key: str) -> Direction:
    """Return the direction of a score key, which may have a category prefix and options. None if it is unknown."""
    directions = _get_directions()
    name, _, options = key.rpartition("/")[2].partition(":")
    # The entry of a metric that returns a dict is followed by the result key.
    for known_key, direction in directions.items():
        result_key = known_key.removeprefix(f"{name}_")
        if result_key != known_key and options.endswith((f"_{result_key}", f"key={result_key}")):
            return direction
    return directions.get(name)


@cache
def _get_directions() -> dict[str, Direction]:
    """Return the direction of every key that the scoring commands print."""
    classes = {
        name: getattr(torch_corrmetrics, class_name)
        for family in FAMILIES
        for name, class_name in get_class_names(family).items()
    }
    for protocol in PROTOCOLS.values():
        classes |= protocol.members
    directions: dict[str, Direction] = {}
    for name, metric_class in classes.items():
        metric = metric_class()
        directions[name] = metric.higher_is_better
        for result_key in metric.result_keys:
            direction = metric._get_direction(result_key)
            directions[f"{name}_{result_key}"] = direction
            directions.setdefault(result_key, direction)
            if name == "decoding_accuracy":
                directions[f"decoding_{result_key}"] = direction
    return directions | OPTIMAL_VALUES
