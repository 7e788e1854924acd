"""The implementation of `corrmetrics reconstruction`."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor

import torch_corrmetrics as tcm
from torch_corrmetrics._metric.functional import compute_stateless
from torch_corrmetrics._metric.inputs import as_tensor, get_work_device
from torch_corrmetrics.cli import format_flag
from torch_corrmetrics.cli.metric_specs import MetricSpec, create_default_specs, get_class_names
from torch_corrmetrics.cli.report import UNNAMED, Direction, Report, describe_direction
from torch_corrmetrics.cli.row_alignment import align_rows
from torch_corrmetrics.cli.sample_reader import SampleReader
from torch_corrmetrics.cli.session import Session
from torch_corrmetrics.reconstruction._core.base import AligningMetric

type Options = Mapping[str, Any]

ALIGNMENT_METRIC = "alignment_metrics"
DECODING_METRIC = "decoding_accuracy"
KEY_PREFIXES = {ALIGNMENT_METRIC: "", DECODING_METRIC: "decoding_"}  # any other dict's keys follow its entry
INPUT_OPTIONS = ("nan_policy", "unit", "embedding_unit")  # which every metric takes
# The options that only some metrics take, with the default that is accepted even if none does.
OPTION_DEFAULTS = {"center": "auto", "decoder": "linear", "k": 10, "split": "blocked_folds"}
CENTER_DESCRIPTIONS = {"auto": "the better centre", "fit": "a fitted circle's centre", "mean": "the mean"}
SPLIT_DESCRIPTIONS = {
    "blocked_folds": "each of 5 contiguous folds",
    "block": "the last 20% of the rows",
    "random": "a random 20% of the rows (seed 42)",
}


def score_reconstruction(
    session: Session, embedding_file: str, target_file: str, specs: list[MetricSpec], options: Options
) -> Report:
    """Score by the entries of `--metrics`; by default, align and decode, as far as the embedding's width allows."""
    is_all = any(spec.name == "all" for spec in specs)
    named_specs = [spec for spec in specs if spec.name != "all"]
    implicit_names = get_class_names("reconstruction") if is_all else [] if specs else KEY_PREFIXES
    implicit_specs = [spec for spec in create_default_specs(implicit_names) if spec not in named_specs]
    _check_options_are_used([*implicit_specs, *named_specs], options, has_plot="--plot" in session.outputs)
    session.outputs.check_not_inputs([embedding_file, target_file])
    embedding, target, conventions = _read_inputs(session, embedding_file, target_file, options)

    width = embedding.shape[1]
    is_spatial = options["manifold"] == "spatial"
    is_applicable = {ALIGNMENT_METRIC: is_spatial or width <= 2, DECODING_METRIC: is_spatial or width >= 2}
    if not specs:
        implicit_specs = [spec for spec in implicit_specs if is_applicable[spec.name]]
    scores: dict[str, tuple[Any, Direction]] = {}
    errors: dict[str, ValueError] = {}
    for spec in [*implicit_specs, *named_specs]:
        try:
            scores |= _compute_scores(spec, embedding, target, options)
        except ValueError as error:
            if not is_all or spec in named_specs:
                raise
            errors[spec.name] = error  # the metric is for another manifold or width
    if not scores:
        raise errors[ALIGNMENT_METRIC]

    conventions["errors"] = "in the positions' units" if is_spatial else "in radians"
    conventions["alignment"] = _describe_alignment(width, options)
    has_decoder = is_applicable[DECODING_METRIC] or specs
    conventions["decoder"] = _describe_decoder(options) if has_decoder else "none: one column is read as angles"
    if any(spec.options for spec in named_specs):
        conventions["decoder"] += ", unless the options in a key say otherwise"
    if errors:
        conventions["left out"] = f"{', '.join(errors)}; name one in --metrics to see the reason"
    values = {key: value for key, (value, _) in scores.items()}
    notes = {key: describe_direction(direction) for key, (_, direction) in scores.items()}
    draw_panel = partial(_draw_reconstruction, embedding, target, is_applicable[ALIGNMENT_METRIC], options)
    return Report({UNNAMED: values}, notes, conventions, [draw_panel])


def _read_inputs(
    session: Session, embedding_file: str, target_file: str, options: Options
) -> tuple[Tensor, Tensor, dict[str, str]]:
    """Return the embedding, the target, and the report's lines about them."""
    reader = SampleReader(
        [embedding_file, target_file],
        match_by_name=options["match_rows"] == "name",
        allow_nan=options["nan_policy"] == "omit",
        nan_hint="To drop such rows, pass --nan-policy omit.",
    )
    target_input = reader.read_target(target_file)
    embedding_input = reader.read_matrix(embedding_file)
    row_matching = align_rows([embedding_input, target_input])
    device = get_work_device(session.device)
    embedding = as_tensor(embedding_file, embedding_input.values).to(device)
    target = as_tensor(target_file, target_input.values).to(device)
    if options["manifold"] == "circular" and target.shape[1] != 1:
        raise ValueError(
            f"{target_file} must have one column of angles, but has {target_input.description}. "
            "For positions, pass --manifold spatial."
        )
    incomplete_count = int((embedding.isnan().any(1) | target.isnan().any(1)).sum())
    samples = f"{len(embedding) - incomplete_count:,}"
    if incomplete_count:
        samples += f", without the {incomplete_count:,} rows that have a missing value"
    conventions = {
        "samples": samples,
        "rows": row_matching,
        "embedding": embedding_input.description,
        "target": target_input.description,
    }
    return embedding, target, conventions


def _get_metric_class(spec: MetricSpec) -> Any:
    return getattr(tcm, get_class_names("reconstruction")[spec.name])


def _select_options(spec: MetricSpec, options: Options) -> dict[str, Any]:
    """Return the command's options that affect this metric, given the options of its entry."""
    metric_class = _get_metric_class(spec)
    names = {*inspect.signature(metric_class).parameters, *INPUT_OPTIONS}
    if issubclass(metric_class, AligningMetric) and options["manifold"] == "circular":
        names.add("center")
    if "decoder" in names and {**options, **spec.options}["decoder"] != "knn":
        names.remove("k")
    return {name: value for name, value in options.items() if name in names and name not in spec.options}


def _check_options_are_used(specs: list[MetricSpec], options: Options, has_plot: bool) -> None:
    used_names = {name for spec in specs for name in _select_options(spec, options)}
    if has_plot and options["manifold"] == "circular":
        used_names.add("center")
    for name, default in OPTION_DEFAULTS.items():
        if options.get(name, default) != default and name not in used_names:
            if name == "k" and any(spec.name == DECODING_METRIC and not spec.options for spec in specs):
                cause = "it needs --decoder knn"
            elif name == "center" and options["manifold"] == "spatial":
                cause = "it needs --manifold circular"
            else:
                cause = f"none of {', '.join(spec.key for spec in specs)} takes it"
            raise ValueError(f"{format_flag(name)} {options[name]} has no effect: {cause}.")


def _compute_scores(
    spec: MetricSpec, embedding: Tensor, target: Tensor, options: Options
) -> dict[str, tuple[Any, Direction]]:
    """Return one metric's scores and their directions, by their keys in the report."""
    metric_class = _get_metric_class(spec)
    command_options = _select_options(spec, options)
    metric = spec.create_metric(metric_class, command_options)
    if metric.manifold != options["manifold"]:
        raise ValueError(f"{spec.key} is for --manifold {metric.manifold}.")
    inputs = {metric._embedding_name: embedding, "target": target}
    result = compute_stateless(metric_class, {**command_options, **spec.options}, **inputs)
    if not isinstance(result, dict):
        return {spec.key: (result, metric.higher_is_better)}
    prefix = KEY_PREFIXES.get(spec.key, f"{spec.key}_")
    return {prefix + key: (value, metric._get_direction(key)) for key, value in result.items()}


def _describe_alignment(width: int, options: Options) -> str:
    if options["manifold"] == "spatial":
        return "Procrustes: shift, rotation, reflection and scale"
    if width > 2:
        return f"none: it needs a ring in 2 columns, and there are {width}"
    if width == 2:
        return f"the best offset and orientation of the angles about {CENTER_DESCRIPTIONS[options['center']]}"
    return "the best offset and orientation"


def _describe_decoder(options: Options) -> str:
    settings = OPTION_DEFAULTS | dict(options)
    decoder = "linear" if settings["decoder"] == "linear" else f"the {settings['k']} nearest training rows"
    return f"{decoder}, tested on {SPLIT_DESCRIPTIONS[str(settings['split'])]}"


def _draw_reconstruction(embedding: Tensor, target: Tensor, can_align: bool, options: Options, ax: Any) -> None:
    input_options = {name: options[name] for name in INPUT_OPTIONS if name in options}
    if options["manifold"] == "spatial":
        tcm.plot.decoded_position(embedding, target, nan_policy=options["nan_policy"], ax=ax)
    elif can_align:
        tcm.plot.decoded_angle(embedding, target, center=options["center"], ax=ax, **input_options)
    else:
        decoder = tcm.functional.fit_decoder(embedding, target, **input_options)
        tcm.plot.decoded_angle(
            decoder(embedding),
            target,
            nan_policy="omit",
            unit=options.get("unit"),
            ax=ax,
            allow_rotation=False,
            allow_reflection=False,
        )
        ax.set_title("linear decoder, fitted on all rows", fontsize="medium")
