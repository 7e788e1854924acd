"""The implementations of `corrmetrics map` and `corrmetrics dataset`."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch_corrmetrics import plot
from torch_corrmetrics.cli.maps.array_sources import ArraySource
from torch_corrmetrics.cli.maps.conventions import describe_dataset, describe_score, describe_scoring
from torch_corrmetrics.cli.maps.dataset_index import DatasetIndex
from torch_corrmetrics.cli.maps.dataset_outputs import add_outputs
from torch_corrmetrics.cli.maps.methods import parse_method_formats
from torch_corrmetrics.cli.maps.metric_plan import CURVE_KEY, MetricPlan
from torch_corrmetrics.cli.maps.options import DatasetPaths, MethodFormat, ScoringOptions
from torch_corrmetrics.cli.maps.pair_files import PairFiles
from torch_corrmetrics.cli.maps.scoring import DatasetScorer
from torch_corrmetrics.cli.maps.truth_files import find_single_truth
from torch_corrmetrics.cli.report import UNNAMED, Report
from torch_corrmetrics.cli.session import Session
from torch_corrmetrics.cli.table_writers import NumberFormats


def score_map(
    session: Session,
    shape_a: Path,
    shape_b: Path,
    prediction_files: Mapping[str, str],
    truth_files: Mapping[str, str],
    method_format: MethodFormat,
    options: ScoringOptions,
) -> Report:
    """Score one pair. The files are keyed like the sources of `PairFiles`."""
    plan = MetricPlan(options, "--corr-a", needs_curve="--plot" in session.outputs)
    if "reverse_map" in prediction_files:
        plan.add_metric("bijectivity_error")
    prediction = {name: ArraySource(file) for name, file in prediction_files.items()}
    truth = find_single_truth(truth_files, needs_mirror=options.symmetry is not None)
    pair = PairFiles(shape_a, shape_b, truth, {UNNAMED: prediction})
    session.outputs.check_not_inputs(pair.list_files())
    scorer = DatasetScorer(session, [pair], plan, {UNNAMED: method_format}, options.corr_base or method_format.base)
    if "reverse_map" in prediction_files and plan.get_reverse_map_usage() == "unused":
        raise ValueError("--reverse-map has no effect: it needs bijectivity_error, and maps that give vertices.")
    reader = scorer.prediction_readers[UNNAMED]
    if "--plot" in session.outputs and not reader.input_names & {"p2p21", "points_ba"}:
        raise ValueError("--plot needs a vertex map, so a functional map needs --evecs-a and --evecs-b.")
    report = _compute_report(scorer, {"map": f"from B, {shape_b}, to A, {shape_a}"})
    if "--plot" in session.outputs:
        report.panels = _create_map_panels(scorer, pair)
    return report


def score_dataset(
    session: Session,
    paths: DatasetPaths,
    form_values: Sequence[str],
    base_values: Sequence[str],
    options: ScoringOptions,
    number_formats: NumberFormats,
) -> Report:
    """Score every method on the same pairs."""
    plan = MetricPlan(options, "--corr", needs_curve="--plot" in session.outputs or "--curves" in session.outputs)
    index = DatasetIndex(paths, needs_mirror=options.symmetry is not None, reverse_maps=plan.get_reverse_map_usage())
    formats = parse_method_formats(form_values, base_values, index.methods)
    session.outputs.check_not_inputs(index.input_files)
    scorer = DatasetScorer(session, index.pairs, plan, formats, options.corr_base or formats[UNNAMED].base)
    if "--curves" in session.outputs and CURVE_KEY not in plan.metrics:
        cause = "points have only a Euclidean one: pass --protocol dpc" if scorer.has_truth else "pass it as --corr"
        raise ValueError(f"--curves needs a ground truth and a PCK curve; {cause}.")
    number_formats.check_keys([key for key, _, _ in plan.iterate_scores()])
    report = _compute_report(scorer, describe_dataset(index, paths, plan))
    labels = {name: name or method.get_default_name() for name, method in index.methods.items()}
    add_outputs(report, scorer, labels, number_formats)
    return report


def _compute_report(scorer: DatasetScorer, conventions: dict[str, str]) -> Report:
    """Score the pairs, and append the protocol's conventions to `conventions`. This is a collective."""
    scorer.score_pairs()
    if not scorer.has_truth:
        warnings.warn(
            f"There is no ground truth, so the errors are left out. Pass it as {scorer.plan.truth_flag}, or pass "
            "--corr-a identity if vertex i of B is vertex i of A.",
            stacklevel=2,
        )
    scores = {method: scorer.name_categories(evaluator.compute()) for method, evaluator in scorer.evaluators.items()}
    notes = {
        key: describe_score(metric, direction)
        for key, metric, direction in scorer.plan.iterate_scores()
        if any(key in method_scores for method_scores in scores.values())
    }
    return Report(scores, notes, conventions | describe_scoring(scorer))


def _create_map_panels(scorer: DatasetScorer, pair: PairFiles) -> list[Callable[..., Any]]:
    """Return the colour transfer and, with a ground truth, the error on B and the PCK curve."""
    prediction = {"p2p21": None} | scorer.prediction_readers[UNNAMED].read_hard_map(pair)
    shapes = {"shape_a": scorer.shapes.get_shape_a(pair.shape_a), "shape_b": scorer.shapes.get_shape_b(pair.shape_b)}
    inputs: dict[str, Any] = prediction | shapes
    panels: list[Callable[..., Any]] = [partial(plot.color_transfer, **inputs)]
    if scorer.has_truth:
        error_options = scorer.plan.get_error_settings(has_points="points_ba" in prediction)
        error_options |= scorer.truth_reader.read_indices(pair)
        panels.append(partial(plot.mesh_error, **inputs, **error_options))
    if CURVE_KEY in scorer.plan.metrics:
        panels.append(partial(plot.pck_curves, scorer.evaluators[UNNAMED].curves()[CURVE_KEY]))
    return panels
