"""The output files of `dataset`: the table, the curves, the figure and the scores of each pair."""

import math
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from torch_corrmetrics._metric.plotting import as_numpy, draw_histograms, escape_mathtext
from torch_corrmetrics.cli.maps import pck_figure
from torch_corrmetrics.cli.maps.metric_plan import CURVE_KEY
from torch_corrmetrics.cli.maps.pair_files import PairFiles
from torch_corrmetrics.cli.maps.scoring import DatasetScorer
from torch_corrmetrics.cli.report import UNNAMED, Report
from torch_corrmetrics.cli.table_writers import OVERALL, Column, NumberFormats, prefix_category, write_csv, write_table

type PairScores = Mapping[str, Mapping[str, np.ndarray]]  # by method, then by key
type CurvesByCategory = dict[str, dict[str, np.ndarray]]  # the PCK values by category, then by method

AXIS_NORMALIZATIONS = {"diameter": " / diameter", "sqrt_area": r" / $\sqrt{\mathrm{area}}$", None: ""}


def add_outputs(report: Report, scorer: DatasetScorer, labels: Mapping[str, str], formats: NumberFormats) -> None:
    """Set the report's writers and panels. `labels` are the methods' display names. This is a collective."""
    pair_scores = {
        method: {key: as_numpy(key, values) for key, values in evaluator.per_pair().items() if key in report.notes}
        for method, evaluator in scorer.evaluators.items()
    }
    _warn_of_undefined_scores(scorer.pairs, pair_scores)
    report.writers = {
        "--csv": partial(_write_pair_scores, scorer.pairs, pair_scores, list(report.notes)),
        "--table": partial(
            write_table, list(labels.values()), _create_columns(report, scorer, formats), report.conventions
        ),
    }
    first_key = next(iter(report.notes))
    histograms = {
        escape_mathtext(method): scores[first_key] for method, scores in pair_scores.items() if first_key in scores
    }
    report.panels = [partial(draw_histograms, histograms, xlabel=first_key, ylabel="pairs")]
    if CURVE_KEY not in scorer.plan.metrics:
        return

    thresholds, curves = _compute_curves(scorer, labels)
    report.writers["--curves"] = partial(_write_curves, thresholds, curves)
    curve = scorer.plan.curve
    xlabel = f"{curve.distance.capitalize()} error{AXIS_NORMALIZATIONS[curve.normalize]}"
    if list(labels) == [UNNAMED] and not scorer.categories:  # one method is inspected, rather than compared
        report.panels.insert(0, partial(pck_figure.draw_curves, thresholds, curves[OVERALL], xlabel))
    else:
        overall_title = "All pairs" if scorer.categories else ""
        panels = [(category or overall_title, curves[category]) for category in curves]
        report.writers["--plot"] = partial(pck_figure.save_figure, thresholds, panels, xlabel)


def _warn_of_undefined_scores(pairs: Sequence[PairFiles], pair_scores: PairScores) -> None:
    for method, scores in pair_scores.items():
        for key, values in scores.items():
            is_undefined = np.isnan(values)
            if is_undefined.any():
                first_name = pairs[int(is_undefined.argmax())].get_prediction_name(method)
                warnings.warn(
                    f"{is_undefined.sum():,} of the pairs have no {key}. The first is {first_name}.", stacklevel=2
                )
                return


def _create_columns(report: Report, scorer: DatasetScorer, formats: NumberFormats) -> list[Column]:
    directions = {key: direction for key, _, direction in scorer.plan.iterate_scores() if key in report.notes}
    columns = []
    for category in (*scorer.categories, OVERALL):
        for key, direction in directions.items():
            scale = formats.get_scale(key)
            values = [
                scale * float(scores.get(prefix_category(key, category), math.nan)) for scores in report.scores.values()
            ]
            columns.append(Column(category, key, direction, values, scale, formats.get_digits(key)))
    return columns


def _compute_curves(scorer: DatasetScorer, labels: Mapping[str, str]) -> tuple[np.ndarray, CurvesByCategory]:
    """Return the thresholds and the PCK values, with `OVERALL` last. This is a collective."""
    curves: CurvesByCategory = {category: {} for category in (*scorer.categories, OVERALL)}
    for method, evaluator in scorer.evaluators.items():
        if CURVE_KEY not in evaluator.metrics:
            continue
        method_curves = scorer.name_categories(evaluator.curves())
        for category in curves:
            thresholds, pck = method_curves[prefix_category(CURVE_KEY, category)]
            curves[category][labels[method]] = as_numpy("pck", pck)
    return as_numpy("thresholds", thresholds), curves


def _write_curves(thresholds: np.ndarray, curves: CurvesByCategory, path: Path) -> None:
    categories = [OVERALL, *(category for category in curves if category != OVERALL)]
    header = [prefix_category(label, category) for category in categories for label in curves[category]]
    columns = [pck for category in categories for pck in curves[category].values()]
    write_csv(["threshold", *header], np.column_stack([thresholds, *columns]).tolist(), path)


def _write_pair_scores(pairs: Sequence[PairFiles], pair_scores: PairScores, keys: Sequence[str], path: Path) -> None:
    rows = []
    for method, scores in pair_scores.items():
        for pair_index, pair in enumerate(pairs):
            row = {"method": method, "shape_a": pair.labels[0], "shape_b": pair.labels[1], "category": pair.category}
            rows.append(row | {key: scores[key][pair_index].item() if key in scores else math.nan for key in keys})
    header = [name for name in rows[0] if any(row[name] != "" for row in rows)]  # the method or category may be absent
    write_csv(header, ([row[name] for name in header] for row in rows), path)
