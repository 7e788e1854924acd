"""The arguments and help of the map commands. Their implementations are slow to import, so each imports its own."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from torch_corrmetrics.cli.maps.options import DatasetPaths, IndexBase, MapForm, MethodFormat, ScoringOptions
from torch_corrmetrics.cli.metric_specs import parse_metric_specs
from torch_corrmetrics.cli.options import (
    DeviceOption,
    DigitsOption,
    JsonOption,
    PlotOption,
    ProgressOption,
    ScaleOption,
    drop_unset,
)
from torch_corrmetrics.correspondence._core.names import ProtocolName, Symmetry

BASE_HELP = "The index of the first vertex or face in the index files; auto requires conclusive evidence."
FORM_HELP = "What the map files contain; auto decides by the array's shape."
# The help of the other inputs. `map` takes a file for each, and `dataset` a pattern.
INPUT_HELP = {
    "corr_a": "The true vertices on A; alone, one per vertex of B, or barycentric rows. Or the word identity.",
    "corr_b": "The corresponding vertices on B.",
    "corr_a_sym": "The mirrored ground truth on A.  [default: the file of A with .sym before its extension]",
    "mask_a": "For partial shapes: 1 for each vertex of A in the true overlap, else 0.",
    "mask_b": "The same for B.",
    "overlap_ab": "The predicted overlap: a score between 0 and 1 for each vertex of A.",
    "overlap_ba": "The same for B.",
    "reverse_map": "The map from A to B, in the form of MAP. Adds bijectivity_error.",
    "feat_a": "The features of A's vertices. Without MAP, each vertex of B maps to the nearest by cosine.",
    "feat_b": "The same for B.",
    "evecs_a": "The eigenvectors of A. With them, MAP is a functional map.",
    "evecs_b": "The same for B.",
    "evals_a": "The eigenvalues of A, for functional_map_residuals.",
    "evals_b": "The same for B.",
}

ShapeAArgument = Annotated[Path, Argument(metavar="SHAPE_A", help="The shape that the map points into.")]
ShapeBArgument = Annotated[Path, Argument(metavar="SHAPE_B", help="The shape whose vertices are mapped.")]
ProtocolOption = Annotated[ProtocolName, Option(help="The evaluation protocol, for comparison with its papers.")]
MetricsOption = Annotated[
    list[str] | None,
    Option(
        metavar="NAME,...",
        help="Only these scores: the protocol's, or other correspondence metrics in snake case. NAME:a=1:b=2 sets "
        "options of a metric.",
    ),
]
SymmetryOption = Annotated[
    Symmetry | None, Option(help="Also accept the mirrored ground truth, per point or per pair.")
]
TMaxOption = Annotated[
    float | None,
    Option(metavar="ERROR", help="The last threshold of the PCK curve and its AUC.  [default: the protocol's]"),
]
GeodesicsOption = Annotated[
    Literal["dijkstra", "heat", "exact"] | None,
    Option(help="The geodesic method, if the protocol does not fix it.  [default: dijkstra]"),
]
BasesOption = Annotated[list[str] | None, Option(metavar="[NAME=]auto|0|1", help=f"{BASE_HELP}  [default: auto]")]
FormsOption = Annotated[
    list[str] | None,
    Option(metavar="[NAME=]FORM", help=f"{FORM_HELP} Or indices, barycentric, points, soft, fmap, fmap_adjoint."),
]
CorrBaseOption = Annotated[IndexBase | None, Option(help="The base of the ground truth, if it differs from --base.")]


def _create_file_option(name: str) -> Any:
    return Option(metavar="FILE", help=INPUT_HELP[name])


def _create_pattern_option(name: str) -> Any:
    return Option(metavar="PATTERN", help=f"In {'--maps' if 'overlap' in name else '--corr'}. {INPUT_HELP[name]}")


def _create_shape_arrays_option(description: str) -> Any:
    return Option(metavar="[NAME=]PATH", help=description)


def run_map(
    shape_a: ShapeAArgument,
    shape_b: ShapeBArgument,
    map_file: Annotated[
        str | None, Argument(metavar="[MAP]", help="The match on A of each vertex of B, or a functional map.")
    ] = None,
    corr_a: Annotated[str | None, _create_file_option("corr_a")] = None,
    corr_b: Annotated[str | None, _create_file_option("corr_b")] = None,
    corr_a_sym: Annotated[str | None, _create_file_option("corr_a_sym")] = None,
    mask_a: Annotated[str | None, _create_file_option("mask_a")] = None,
    mask_b: Annotated[str | None, _create_file_option("mask_b")] = None,
    overlap_ab: Annotated[str | None, _create_file_option("overlap_ab")] = None,
    overlap_ba: Annotated[str | None, _create_file_option("overlap_ba")] = None,
    reverse_map: Annotated[str | None, _create_file_option("reverse_map")] = None,
    feat_a: Annotated[str | None, _create_file_option("feat_a")] = None,
    feat_b: Annotated[str | None, _create_file_option("feat_b")] = None,
    evecs_a: Annotated[str | None, _create_file_option("evecs_a")] = None,
    evecs_b: Annotated[str | None, _create_file_option("evecs_b")] = None,
    evals_a: Annotated[str | None, _create_file_option("evals_a")] = None,
    evals_b: Annotated[str | None, _create_file_option("evals_b")] = None,
    form: Annotated[MapForm, Option(help=FORM_HELP)] = "auto",
    protocol: ProtocolOption = "default",
    metrics: MetricsOption = None,
    geodesics: GeodesicsOption = None,
    symmetry: SymmetryOption = None,
    t_max: TMaxOption = None,
    base: Annotated[IndexBase, Option(help=BASE_HELP)] = "auto",
    corr_base: CorrBaseOption = None,
    as_json: JsonOption = False,
    plot: PlotOption = None,
    device: DeviceOption = "auto",
    progress: ProgressOption = True,
) -> None:
    """Score one map from shape B to shape A."""
    from torch_corrmetrics.cli.maps.run import score_map
    from torch_corrmetrics.cli.session import Session

    prediction_files = drop_unset(
        map=map_file,
        reverse_map=reverse_map,
        overlap_ab=overlap_ab,
        overlap_ba=overlap_ba,
        feat_a=feat_a,
        feat_b=feat_b,
        evecs_a=evecs_a,
        evecs_b=evecs_b,
        evals_a=evals_a,
        evals_b=evals_b,
    )
    truth_files = drop_unset(corr_a=corr_a, corr_b=corr_b, corr_a_sym=corr_a_sym, mask_a=mask_a, mask_b=mask_b)
    options = ScoringOptions(protocol, parse_metric_specs(metrics or ()), geodesics, symmetry, t_max, corr_base)
    session = Session(device, progress, as_json, {"--plot": plot})
    compute_report = partial(
        score_map, session, shape_a, shape_b, prediction_files, truth_files, MethodFormat(form, base), options
    )
    session.run(compute_report, is_distributed=False)


def run_dataset(
    shapes: Annotated[
        Path,
        Option(
            metavar="DIR",
            help="The shapes, each named by its file's stem. They may be in a subdirectory per category or per pair.",
        ),
    ],
    maps: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]PATH",
            help="A method's maps: a directory, or one .npz, .mat or .pt file. Repeat it to compare methods.",
        ),
    ] = None,
    corr: Annotated[
        Path | None, Option(metavar="DIR", help="The ground truth: a file named like each shape, or like each map.")
    ] = None,
    shapes_b: Annotated[
        Path | None, Option(metavar="DIR", help="The shapes B, if --shapes has only the shapes A.")
    ] = None,
    pattern: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]TEXT",
            help="The name of the map from shape {b} to shape {a}, or in the directory {pair}. A trailing :KEY selects "
            "a variable.  [default: {b}_to_{a}, or {pair}]",
        ),
    ] = None,
    pairs: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Only these pairs: two names per line, in the order of --pattern, and optionally a category.",
        ),
    ] = None,
    features: Annotated[
        list[str] | None,
        _create_shape_arrays_option(
            "A method's features: a directory or archive with an array per shape, or a path with {shape} in it."
        ),
    ] = None,
    evecs: Annotated[
        list[str] | None, _create_shape_arrays_option("The eigenvectors of functional maps, stored like --features.")
    ] = None,
    evals: Annotated[
        list[str] | None, _create_shape_arrays_option("The eigenvalues, for functional_map_residuals.")
    ] = None,
    form: FormsOption = None,
    corr_a: Annotated[str | None, _create_pattern_option("corr_a")] = None,
    corr_b: Annotated[str | None, _create_pattern_option("corr_b")] = None,
    corr_a_sym: Annotated[str | None, _create_pattern_option("corr_a_sym")] = None,
    mask_a: Annotated[str | None, _create_pattern_option("mask_a")] = None,
    mask_b: Annotated[str | None, _create_pattern_option("mask_b")] = None,
    overlap_ab: Annotated[str | None, _create_pattern_option("overlap_ab")] = None,
    overlap_ba: Annotated[str | None, _create_pattern_option("overlap_ba")] = None,
    protocol: ProtocolOption = "default",
    metrics: MetricsOption = None,
    geodesics: GeodesicsOption = None,
    symmetry: SymmetryOption = None,
    t_max: TMaxOption = None,
    base: BasesOption = None,
    corr_base: CorrBaseOption = None,
    table: Annotated[Path | None, Option(metavar="FILE", help="Save a row per method, as .tex, .md or .csv.")] = None,
    scale: ScaleOption = None,
    digits: DigitsOption = None,
    curves: Annotated[Path | None, Option(metavar="FILE", help="Save the PCK curves as CSV.")] = None,
    csv: Annotated[Path | None, Option(metavar="FILE", help="Save the scores of each pair.")] = None,
    as_json: JsonOption = False,
    plot: PlotOption = None,
    device: DeviceOption = "auto",
    progress: ProgressOption = True,
) -> None:
    """Score and compare the maps of one or more methods on a dataset."""
    from torch_corrmetrics.cli.maps.run import score_dataset
    from torch_corrmetrics.cli.session import Session
    from torch_corrmetrics.cli.table_writers import parse_number_formats

    if table is None and (scale or digits):
        raise ValueError("--scale and --digits have no effect without --table.")
    paths = DatasetPaths(
        shapes=shapes,
        shapes_b=shapes_b,
        corr=corr,
        pairs=pairs,
        maps=maps or (),
        map_patterns=pattern or (),
        shape_arrays={"features": features or (), "evecs": evecs or (), "evals": evals or ()},
        input_patterns=drop_unset(
            corr_a=corr_a,
            corr_b=corr_b,
            corr_a_sym=corr_a_sym,
            mask_a=mask_a,
            mask_b=mask_b,
            overlap_ab=overlap_ab,
            overlap_ba=overlap_ba,
        ),
    )
    options = ScoringOptions(protocol, parse_metric_specs(metrics or ()), geodesics, symmetry, t_max, corr_base)
    number_formats = parse_number_formats(scale or (), digits or ())
    session = Session(device, progress, as_json, {"--csv": csv, "--table": table, "--curves": curves, "--plot": plot})
    compute_report = partial(score_dataset, session, paths, form or (), base or (), options, number_formats)
    session.run(compute_report, is_distributed=True)


def run_texture(
    shape_a: ShapeAArgument,
    shape_b: ShapeBArgument,
    maps: Annotated[
        list[str] | None, Argument(metavar="[NAME=]MAP...", help="Each method's map from B to A, in any form.")
    ] = None,
    plot: PlotOption = None,
    export: Annotated[
        Path | None, Option(metavar="DIR", help="Write the textured shapes as OBJ with MTL, or point clouds as PLY.")
    ] = None,
    kind: Annotated[
        Literal["texture", "color", "error"], Option(help="What --plot draws on B. error needs --corr-a.")
    ] = "texture",
    squares: Annotated[
        int | None, Option(min=1, metavar="COUNT", help="The squares along the widest axis of A.  [default: 16]")
    ] = None,
    view: Annotated[
        tuple[float, float] | None,
        Option(metavar="AZIMUTH ELEVATION", help="In degrees.  [default: the side that shows most]"),
    ] = None,
    up: Annotated[str, Option(metavar="AXIS", help="The axis that points up in the figure, such as y or z.")] = "y",
    feat_a: Annotated[
        list[str] | None, Option(metavar="[NAME=]FILE", help="The features of A, for a method that has no map.")
    ] = None,
    feat_b: Annotated[list[str] | None, Option(metavar="[NAME=]FILE", help=INPUT_HELP["feat_b"])] = None,
    evecs_a: Annotated[str | None, _create_file_option("evecs_a")] = None,
    evecs_b: Annotated[str | None, _create_file_option("evecs_b")] = None,
    form: FormsOption = None,
    base: BasesOption = None,
    corr_a: Annotated[str | None, _create_file_option("corr_a")] = None,
    corr_b: Annotated[str | None, _create_file_option("corr_b")] = None,
    corr_base: CorrBaseOption = None,
    protocol: ProtocolOption = "default",
) -> None:
    """Transfer a checkerboard from shape A to shape B, through the map of each method."""
    from torch_corrmetrics.cli.maps.texture import FigureOptions, TextureFiles, transfer_texture

    files = TextureFiles(
        shape_a=shape_a,
        shape_b=shape_b,
        predictions={"map": maps or (), "feat_a": feat_a or (), "feat_b": feat_b or ()},
        eigenvectors=drop_unset(evecs_a=evecs_a, evecs_b=evecs_b),
        truth=drop_unset(corr_a=corr_a, corr_b=corr_b),
    )
    figure_options = FigureOptions(plot, kind, view, up, ScoringOptions(protocol, (), None, None, None, corr_base))
    transfer_texture(files, form or (), base or (), figure_options, export, drop_unset(n_squares=squares))
