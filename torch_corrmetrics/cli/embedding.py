"""The implementation of `corrmetrics embedding`."""

import fnmatch
import warnings
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import torch_corrmetrics as tcm
from torch_corrmetrics._metric.plotting import as_numpy, escape_mathtext
from torch_corrmetrics._metric.results import TooFewSamplesError
from torch_corrmetrics.cli import format_flag
from torch_corrmetrics.cli.embedding_metrics import DEFAULT_K, MetricSelection
from torch_corrmetrics.cli.metric_specs import MetricSpec
from torch_corrmetrics.cli.report import UNNAMED, Report
from torch_corrmetrics.cli.row_alignment import SampleFile, align_rows
from torch_corrmetrics.cli.sample_reader import SampleReader, is_distance_matrix
from torch_corrmetrics.cli.session import Session
from torch_corrmetrics.embedding._core.samples import Samples
from torch_corrmetrics.embedding.comparison import score_candidates
from torch_corrmetrics.io.anndata_files import list_anndata_keys
from torch_corrmetrics.io.errors import format_names, translate_read_errors
from torch_corrmetrics.io.paths import get_format, split_file_key

# The full R_NX curve sorts every row, so above this sample count the plotted curve ends at `SHORT_CURVE_K_MAX`.
MAX_SAMPLES_FOR_FULL_CURVE = 5000
SHORT_CURVE_K_MAX = 100
LINEAR_CONSISTENCY_SAMPLES_PER_COLUMN = 10  # with fewer it is NaN, whereas other metrics raise


class EmbeddingFiles(NamedTuple):
    """The command's input arguments, as typed."""

    high: str
    lows: list[str]
    labels: Mapping[str, str]  # by input name: "labels" and "batch_labels"
    transpose: bool
    match_by_name: bool


class EmbeddingInputs(NamedTuple):
    """The content of `EmbeddingFiles`, with all rows in the same order."""

    high: SampleFile
    lows: dict[str, SampleFile]
    labels: dict[str, SampleFile]
    row_matching: str  # for the report


class ScoredPoints(tcm.EmbeddingMetric):
    """The embedding of the scored samples, which under `max_samples` are a subset of the file's rows."""

    def score(self, samples: Samples) -> Any:
        return samples.x_low


def score_embeddings(
    session: Session, files: EmbeddingFiles, specs: list[MetricSpec], options: Mapping[str, Any]
) -> Report:
    """Score each embedding, with one neighbour search of the data. `options` are those that the user set."""
    has_plot = "--plot" in session.outputs
    if has_plot and options.get("metric_low") == "precomputed":
        raise ValueError("--plot needs the coordinates of LOW, but --distance-low is precomputed.")
    selection = MetricSelection(specs, files.labels.keys(), options, has_plot)
    session.outputs.check_not_inputs([files.high, *files.lows, *files.labels.values()])
    inputs = _read_inputs(files, options)
    row_count = inputs.high.values.shape[0]
    sample_count = min(row_count, options.get("max_samples", row_count))
    k = options.get("k", DEFAULT_K)
    if sample_count < k + 2 and (has_plot or (selection.uses_k(k) and not selection.is_all)):
        raise ValueError(f"--k {k} needs at least {k + 2} samples, but there are {sample_count}.")
    if selection.is_all and sample_count <= LINEAR_CONSISTENCY_SAMPLES_PER_COLUMN * inputs.high.values.shape[1]:
        selection.omit("linear_consistency", "too few samples")

    score: Callable[..., Any] = partial(
        score_candidates,
        inputs.high.values,
        {name: low.values for name, low in inputs.lows.items()},
        with_errors="n_queries" in options,
        device=session.device,
        progress=session.progress,
        **{name: file.values for name, file in inputs.labels.items()},
        **selection.shared_options,
    )
    plot_metrics = _create_plot_metrics(k, sample_count) if has_plot else {}
    try:
        results = score(selection.metrics | plot_metrics, communicator=session.communicator)
    except ValueError as error:
        if not (selection.is_all and _is_too_few_samples(error)):
            raise
        _omit_metrics_with_too_few_samples(selection, score)
        results = score(selection.metrics | plot_metrics, communicator=session.communicator)

    scores = {}
    standard_errors = {}
    for name, result in results.items():
        candidate = name if len(inputs.lows) > 1 or files.lows != list(inputs.lows) else UNNAMED
        scores[candidate] = selection.rename_scores(result.scores)
        standard_errors[candidate] = selection.rename_scores(result.standard_errors)
    conventions = _describe_conventions(inputs, selection, options, sample_count)
    report = Report(scores, selection.describe_scores(), conventions, standard_errors=standard_errors)
    if has_plot:
        report.panels = _create_panels({name: result.scores for name, result in results.items()}, k)
        if len(inputs.lows) == 1:
            (low,) = inputs.lows.values()
            distances = {name: options[name] for name in ("metric", "metric_low") if name in options}
            report.panels.append(partial(tcm.plot.shepard_diagram, inputs.high.values, low.values, **distances))
    return report


def _read_inputs(files: EmbeddingFiles, options: Mapping[str, Any]) -> EmbeddingInputs:
    low_arguments = [match for argument in files.lows for match in _expand_wildcard(argument, [files.high])]
    reader = SampleReader([files.high, *low_arguments, *files.labels.values()], files.match_by_name)
    # The labels come first, so that their columns are left out of the coordinates.
    labels = {name: reader.read_labels(argument, format_flag(name)) for name, argument in files.labels.items()}
    high = reader.read_matrix(
        files.high,
        keep_sparse=True,
        transpose=files.transpose,
        is_distance_matrix=options.get("metric") == "precomputed",
    )
    is_low_precomputed = options.get("metric_low") == "precomputed"
    lows = {argument: reader.read_matrix(argument, is_distance_matrix=is_low_precomputed) for argument in low_arguments}
    if "metric" not in options:
        _check_not_distance_matrix(high, "--distance")
    if "metric_low" not in options:
        for low in lows.values():
            _check_not_distance_matrix(low, "--distance-low")
    return EmbeddingInputs(high, lows, labels, align_rows([high, *lows.values(), *labels.values()]))


def _expand_wildcard(argument: str, excluded_arguments: Collection[str]) -> list[str]:
    """Expand an AnnData key with `*`, such as `cells.h5ad:obsm/*`, to the matching elements."""
    file, key = split_file_key(argument)
    if key is None or "*" not in key or get_format(file) not in (".h5ad", ".zarr"):
        return [argument]
    with translate_read_errors(file):
        keys = [name for name in list_anndata_keys(file) if name != "obs"]
    excluded_keys = [other_key for other, other_key in map(split_file_key, excluded_arguments) if file.samefile(other)]
    matches = [name for name in keys if fnmatch.fnmatchcase(name, key) and name not in excluded_keys]
    if not matches:
        raise ValueError(f"{file} has no element that matches {key!r} other than HIGH, only {format_names(keys, 40)}.")
    return [argument.removesuffix(key) + name for name in matches]


def _check_not_distance_matrix(file: SampleFile, flag: str) -> None:
    if is_distance_matrix(file.values):
        raise ValueError(
            f"{file.argument} is square, symmetric and non-negative with a zero diagonal, like a distance matrix. "
            f"Pass {flag} precomputed if it is one, or {flag} euclidean if its rows are coordinates."
        )


def _omit_metrics_with_too_few_samples(selection: MetricSelection, score: Callable[..., Any]) -> None:
    """Run each metric separately in this process, and omit those that have too few samples."""
    for key, metric in list(selection.metrics.items()):
        try:
            with warnings.catch_warnings(action="ignore"):  # the final run repeats the warnings
                score({key: metric}, with_errors=False)
        except ValueError as error:  # the final run reports any other error
            if _is_too_few_samples(error):
                selection.omit(key, "too few samples")


def _is_too_few_samples(error: ValueError) -> bool:
    return isinstance(error, TooFewSamplesError) or isinstance(error.__context__, TooFewSamplesError)


def _describe_conventions(
    inputs: EmbeddingInputs, selection: MetricSelection, options: Mapping[str, Any], sample_count: int
) -> dict[str, str]:
    row_count = inputs.high.values.shape[0]
    is_subset = sample_count < row_count
    conventions = {
        "samples": f"a pseudo-random {sample_count:,} of {row_count:,}" if is_subset else f"all {row_count:,}"
    }
    if "n_queries" in options:
        query_count = min(options["n_queries"], sample_count)
        seed = options.get("seed", 0)
        conventions["queries"] = f"{query_count:,} (seed {seed}), ranked against all; ± is the standard error"
    conventions["rows"] = inputs.row_matching
    conventions["data"] = f"{inputs.high.description}, {options.get('metric', 'euclidean')} distance"
    for argument, low in inputs.lows.items():
        topic = argument if len(inputs.lows) > 1 else "embedding"
        conventions[topic] = f"{low.description}, {options.get('metric_low', 'euclidean')} distance"
    for name, file in inputs.labels.items():
        conventions[name.replace("_", " ")] = file.description
    return conventions | selection.describe_conventions()


def _create_plot_metrics(k: int, sample_count: int) -> dict[str, tcm.EmbeddingMetric]:
    k_max = None if sample_count <= MAX_SAMPLES_FOR_FULL_CURVE else SHORT_CURVE_K_MAX
    return {
        "plot_points": ScoredPoints(),
        "plot_scores": tcm.Trustworthiness(k, average="none"),
        "plot_curve": tcm.CoRankingCurve(k_max),
    }


def _create_panels(results: dict[str, dict[str, Any]], k: int) -> list[Callable[..., Any]]:
    """Return a scatter plot of each embedding, coloured by trustworthiness on one scale, and the R_NX curves."""
    point_scores = np.concatenate([as_numpy("scores", result["plot_scores"]) for result in results.values()])
    finite_scores = point_scores[np.isfinite(point_scores)]

    def draw_points(name: str, ax: Any) -> None:
        result = results[name]
        tcm.plot.point_scores(result["plot_points"], result["plot_scores"], label=f"trustworthiness (k = {k})", ax=ax)
        if len(results) > 1:
            ax.set_title(escape_mathtext(name), fontsize="medium")
            if len(finite_scores) and (lower_limit := np.percentile(finite_scores, 1)) < finite_scores.max():
                ax.collections[0].set_clim(lower_limit, finite_scores.max())

    curves = {name: result["plot_curve"] for name, result in results.items()}
    draw_curves = partial(tcm.plot.rnx_curves, curves if len(curves) > 1 else next(iter(curves.values())))
    return [*(partial(draw_points, name) for name in results), draw_curves]
