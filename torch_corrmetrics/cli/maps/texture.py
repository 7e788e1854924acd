"""The implementation of `corrmetrics texture`."""

import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from torch_corrmetrics import plot
from torch_corrmetrics._distributed.communicator import LOCAL_COMMUNICATOR
from torch_corrmetrics._metric.plotting import create_offscreen_figure
from torch_corrmetrics.cli import format_flag
from torch_corrmetrics.cli.maps.array_sources import ArraySource
from torch_corrmetrics.cli.maps.methods import parse_method_formats, parse_named_paths
from torch_corrmetrics.cli.maps.metric_plan import MetricPlan
from torch_corrmetrics.cli.maps.options import MethodFormat, ScoringOptions
from torch_corrmetrics.cli.maps.pair_files import PairFiles
from torch_corrmetrics.cli.maps.prediction_reader import PredictionReader
from torch_corrmetrics.cli.maps.shape_cache import ShapeCache
from torch_corrmetrics.cli.maps.truth_files import find_single_truth
from torch_corrmetrics.cli.maps.truth_reader import TruthReader
from torch_corrmetrics.cli.outputs import OutputFiles
from torch_corrmetrics.cli.report import UNNAMED
from torch_corrmetrics.plot.export import get_export_paths

SHAPE_WIDTH_INCHES = 2.6
FIGURE_HEIGHT_INCHES = 4.0


class TextureFiles(NamedTuple):
    """The command's input arguments, as typed."""

    shape_a: Path
    shape_b: Path
    predictions: Mapping[str, Sequence[str]]  # the [NAME=]FILE values of "map", "feat_a" and "feat_b"
    eigenvectors: Mapping[str, str]  # shared by all functional maps
    truth: Mapping[str, str]


class FigureOptions(NamedTuple):
    """The options of the figure."""

    path: Path | None
    kind: Any
    view: tuple[float, float] | None
    up: str
    errors: ScoringOptions  # for the kind "error"


def transfer_texture(
    files: TextureFiles,
    form_values: Sequence[str],
    base_values: Sequence[str],
    figure_options: FigureOptions,
    output_directory: Path | None,
    texture_options: Mapping[str, Any],
) -> None:
    """Save the figure and export the shapes, and print the paths that were written."""
    _check_options(files, figure_options, output_directory, texture_options)
    outputs = OutputFiles({"--plot": figure_options.path})
    outputs.check_writable()
    truth = find_single_truth(files.truth, needs_mirror=False)
    pair = PairFiles(files.shape_a, files.shape_b, truth, _find_predictions(files))
    outputs.check_not_inputs(pair.list_files())
    formats = parse_method_formats(form_values, base_values, pair.predictions)
    plan = MetricPlan(figure_options.errors, "--corr-a", needs_curve=False)
    shapes = ShapeCache(plan.geodesics, torch.device("cpu"))
    maps = {method: _read_hard_map(pair, method, formats[method], shapes) for method in pair.predictions}
    shape_a = shapes.get_shape_a(pair.shape_a)
    shape_b = shapes.get_shape_b(pair.shape_b)
    if output_directory is not None:
        for path in get_export_paths(maps, shape_a, shape_b, output_directory):
            OutputFiles({"--export": path}).check_not_inputs(pair.list_files())
            if figure_options.path and path.resolve() == figure_options.path.resolve():
                raise ValueError(f"--plot and --export both write {path}. Choose another name for --plot.")

    if figure_options.path is not None:
        options = dict(texture_options) if figure_options.kind == "texture" else {}
        if figure_options.kind == "error":
            truth_reader = TruthReader(figure_options.errors.corr_base or formats[UNNAMED].base, shapes)
            truth_reader.infer_base([pair], LOCAL_COMMUNICATOR)
            options |= truth_reader.read_indices(pair)
            options |= plan.get_error_settings(has_points=any("points_ba" in hard_map for hard_map in maps.values()))
        figure = create_offscreen_figure(SHAPE_WIDTH_INCHES * (len(maps) + 1), FIGURE_HEIGHT_INCHES)
        view_options: dict[str, Any] = {"view": figure_options.view, "up": figure_options.up}
        plot.compare_maps(
            maps, shape_a, shape_b, kind=figure_options.kind, ax=figure.add_subplot(), **view_options, **options
        )
        outputs.write({"--plot": partial(figure.savefig, dpi=200, bbox_inches="tight")})
        print(figure_options.path)
    if output_directory is not None:
        print(*plot.export_texture_transfer(maps, shape_a, shape_b, output_directory, **texture_options), sep="\n")


def _check_options(
    files: TextureFiles,
    figure_options: FigureOptions,
    output_directory: Path | None,
    texture_options: Mapping[str, Any],
) -> None:
    if figure_options.path is None and output_directory is None:
        raise ValueError("Pass --plot FILE, --export DIR, or both.")
    if figure_options.path is None and (figure_options.kind, figure_options.view, figure_options.up) != (
        "texture",
        None,
        "y",
    ):
        raise ValueError("--kind, --view and --up have no effect without --plot.")
    if figure_options.kind == "error" and "corr_a" not in files.truth:
        raise ValueError("--kind error needs a ground truth. Pass it as --corr-a.")
    if figure_options.kind != "error" and (files.truth or figure_options.errors.protocol != "default"):
        raise ValueError("--corr-a, --corr-b and --protocol have no effect without --kind error.")
    if texture_options and figure_options.kind != "texture" and output_directory is None:
        raise ValueError(f"--squares has no effect with --kind {figure_options.kind}.")
    if output_directory is not None and output_directory.exists() and not output_directory.is_dir():
        raise ValueError(f"--export takes a directory, but {output_directory} is a file.")


def _find_predictions(files: TextureFiles) -> dict[str, dict[str, ArraySource]]:
    """Return each method's sources. A method without a name is named after its map, or "features"."""
    predictions: dict[str, dict[str, ArraySource]] = {}
    for input_name, values in files.predictions.items():
        is_map = input_name == "map"
        for method, file in parse_named_paths("MAP" if is_map else format_flag(input_name), values, is_map).items():
            predictions.setdefault(method or "features", {})[input_name] = ArraySource(file)
    if not predictions:
        raise ValueError("Missing argument 'MAP'. Pass a map, or features as --feat-a and --feat-b.")
    eigenvectors = {name: ArraySource(file) for name, file in files.eigenvectors.items()}
    return {method: sources | eigenvectors for method, sources in predictions.items()}


def _read_hard_map(pair: PairFiles, method: str, method_format: MethodFormat, shapes: ShapeCache) -> dict[str, Any]:
    reader = PredictionReader(method, method_format, pair, shapes, torch.device("cpu"))
    if not reader.input_names & {"p2p21", "points_ba"}:
        raise ValueError(f"The functional map {pair.get_prediction_name(method)} needs --evecs-a and --evecs-b.")
    reader.infer_base([pair], LOCAL_COMMUNICATOR)
    hard_map = reader.read_hard_map(pair)
    if reader.indices is not None and reader.indices.warning:
        warnings.warn(reader.indices.warning, stacklevel=2)
    return hard_map
