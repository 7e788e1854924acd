"""The arguments and help of the commands. Their implementations are slow to import, so each imports its own."""

import time
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from torch_corrmetrics.cli.maps import commands as map_commands
from torch_corrmetrics.cli.metric_specs import get_class_names, split_files_and_metrics
from torch_corrmetrics.cli.options import (
    DeviceOption,
    DigitsOption,
    JsonOption,
    MatchRowsOption,
    PlotOption,
    ProgressOption,
    ScaleOption,
    StrictCommand,
    drop_unset,
)

app = typer.Typer(
    help="Score embeddings, reconstructions and shape maps that are stored in files.\n\n"
    "Arrays are read from .npy, .npz, .mat, .pt, .mtx, .h5ad, .zarr, .parquet, .csv, .tsv or .txt. FILE:KEY selects "
    "one of several, as in cells.h5ad:obsm/X_umap, and FILE:a,b,c or FILE:a..c selects columns of a table. "
    "Shapes are read from .off, .obj, .ply or .mat.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)

Distance = Literal["euclidean", "cosine", "manhattan", "correlation", "precomputed"]
Unit = Literal["radians", "degrees"]


def _create_metrics_option(family: str, default: str) -> Any:
    names = ", ".join(sorted(get_class_names(family)))
    return Option(
        metavar="NAME...", help=f"Any of {names}; or all. NAME:a=1:b=2 sets options of a metric.  [default: {default}]"
    )


@app.command("embedding", cls=StrictCommand)
def run_embedding(
    context: typer.Context,
    high: Annotated[str, Argument(metavar="HIGH", help="The data, with one row per sample.")],
    lows: Annotated[
        list[str], Argument(metavar="LOW", help="The embedding, or several to compare. FILE.h5ad:obsm/* selects all.")
    ],
    k: Annotated[
        int | None,
        Option("--k", "-k", min=1, help="The number of neighbours.  [default: each metric's own, mostly 10]"),
    ] = None,
    metrics: Annotated[
        list[str] | None, _create_metrics_option("embedding", "knn_preservation trustworthiness continuity")
    ] = None,
    labels: Annotated[
        str | None, Option(metavar="FILE", help="The class of each sample. Adds six metrics of class separation.")
    ] = None,
    batch_labels: Annotated[
        str | None, Option(metavar="FILE", help="The batch of each sample. Adds the metrics of batch mixing.")
    ] = None,
    distance: Annotated[
        Distance | None, Option(help="The distance in HIGH; precomputed for a distance matrix.  [default: euclidean]")
    ] = None,
    distance_low: Annotated[Distance | None, Option(help="The distance in LOW.  [default: euclidean]")] = None,
    transpose: Annotated[bool, Option("--transpose", help="HIGH has one column per sample.")] = False,
    n_queries: Annotated[
        int | None, Option(min=2, help="Estimate the scores from this many samples, each ranked against all.")
    ] = None,
    max_samples: Annotated[int | None, Option(min=3, help="Score a pseudo-random subset of this size.")] = None,
    seed: Annotated[int | None, Option(min=0, help="The seed of the query selection.  [default: 0]")] = None,
    match_rows: MatchRowsOption = "name",
    as_json: JsonOption = False,
    plot: PlotOption = None,
    device: DeviceOption = "auto",
    progress: ProgressOption = True,
) -> None:
    """Score how well embeddings preserve the structure of their data."""
    files, specs = split_files_and_metrics("embedding", [high, *lows], metrics)
    if len(files) < 2:
        context.fail("Missing argument 'LOW'.")
    from torch_corrmetrics.cli.embedding import EmbeddingFiles, score_embeddings
    from torch_corrmetrics.cli.session import Session

    label_files = drop_unset(labels=labels, batch_labels=batch_labels)
    embedding_files = EmbeddingFiles(files[0], files[1:], label_files, transpose, match_rows == "name")
    options = drop_unset(
        k=k, metric=distance, metric_low=distance_low, n_queries=n_queries, max_samples=max_samples, seed=seed
    )
    session = Session(device, progress, as_json, {"--plot": plot})
    session.run(partial(score_embeddings, session, embedding_files, specs, options), is_distributed=True)


@app.command("reconstruction", cls=StrictCommand, context_settings={"allow_extra_args": True})
def run_reconstruction(
    context: typer.Context,
    embedding: Annotated[str, Argument(metavar="EMBEDDING", help="The embedding, with one row per time step.")],
    target: Annotated[str, Argument(metavar="TARGET", help="The true angles or positions.")],
    manifold: Annotated[Literal["circular", "spatial"], Option(help="Angles or positions.")] = "circular",
    metrics: Annotated[
        list[str] | None, _create_metrics_option("reconstruction", "alignment_metrics decoding_accuracy")
    ] = None,
    unit: Annotated[Unit | None, Option(help="The unit of TARGET's angles. Errors are always in radians.")] = None,
    degrees: Annotated[bool, Option("--degrees", help="Short for --unit degrees.")] = False,
    embedding_unit: Annotated[Unit | None, Option(help="The unit of EMBEDDING, if it contains angles.")] = None,
    center: Annotated[
        Literal["auto", "fit", "mean"], Option(help="A ring's centre: a fitted circle's, the mean, or the better one.")
    ] = "auto",
    decoder: Annotated[
        Literal["linear", "knn"], Option(help="Least squares, or the nearest training rows.")
    ] = "linear",
    k: Annotated[
        int | None, Option("--k", "-k", min=1, help="The number of neighbours.  [default: each metric's own]")
    ] = None,
    split: Annotated[
        Literal["blocked_folds", "block", "random"] | None,
        Option(help="The test rows: contiguous folds, the last rows, or random rows.  [default: blocked_folds]"),
    ] = None,
    nan_policy: Annotated[Literal["raise", "omit"], Option(help="omit drops rows with a missing value.")] = "raise",
    match_rows: MatchRowsOption = "name",
    as_json: JsonOption = False,
    plot: PlotOption = None,
    device: DeviceOption = "auto",
) -> None:
    """Score how well an embedding recovers a known angle or position."""
    files, specs = split_files_and_metrics("reconstruction", [embedding, target, *context.args], metrics)
    if len(files) > 2:
        context.fail(f"Got an unexpected extra argument ({files[2]}).")
    if len(files) < 2:
        context.fail("Missing argument 'TARGET'.")
    if degrees and unit == "radians":
        context.fail("--degrees contradicts --unit radians.")
    if degrees and manifold == "spatial":
        raise ValueError("--degrees is for angles, but --manifold is spatial.")
    from torch_corrmetrics.cli.reconstruction import score_reconstruction
    from torch_corrmetrics.cli.session import Session

    options = drop_unset(
        manifold=manifold,
        unit="degrees" if degrees else unit,
        embedding_unit=embedding_unit,
        center=center,
        decoder=decoder,
        k=k,
        split=split,
        nan_policy=nan_policy,
        match_rows=match_rows,
    )
    session = Session(device, False, as_json, {"--plot": plot})
    session.run(partial(score_reconstruction, session, files[0], files[1], specs, options), is_distributed=False)


app.command("map", cls=StrictCommand)(map_commands.run_map)
app.command("dataset", cls=StrictCommand)(map_commands.run_dataset)
app.command("texture", cls=StrictCommand)(map_commands.run_texture)


@app.command("table", cls=StrictCommand)
def run_table(
    runs: Annotated[
        list[str],
        Argument(
            metavar="NAME=RUN.json",
            help="The --json output of a run, and the name of its dataset. NAME:METHOD=RUN.json names the method of a "
            "run that has only one.",
        ),
    ],
    metrics: Annotated[
        list[str] | None, Option(metavar="KEY,...", help="Only these scores.  [default: all but those of categories]")
    ] = None,
    published: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="A CSV with more rows: a method, then columns NAME/KEY. --scale does not apply."),
    ] = None,
    scale: ScaleOption = None,
    digits: DigitsOption = None,
    output: Annotated[
        Path | None,
        Option(
            "--output", "--table", "-o", metavar="FILE", help="Save as .tex, .md or .csv.  [default: print Markdown]"
        ),
    ] = None,
) -> None:
    """Merge saved runs into one table, with a column group per dataset."""
    from torch_corrmetrics.cli.merged_table import merge_runs
    from torch_corrmetrics.cli.table_writers import parse_number_formats

    merge_runs(runs, metrics or [], published or [], parse_number_formats(scale or [], digits or []), output)


@app.command("compile", cls=StrictCommand)
def run_compile(
    device: Annotated[str, Option(metavar="NAME", help="cpu, cuda, cuda:1, ...")] = "cpu",
    width: Annotated[
        list[int] | None,
        Option(min=1, metavar="COUNT", help="A column count of the data, for a GPU. Repeatable.  [default: 128]"),
    ] = None,
) -> None:
    """Compile the kernels into the cache ahead of time, as for a container image."""
    import torch_corrmetrics
    from torch_corrmetrics.cli.session import resolve_device

    start_time = time.perf_counter()
    options = drop_unset(widths=width or None)
    cache_directory = torch_corrmetrics.compile_kernels(str(resolve_device(device)), **options)
    print(f"Compiled the kernels into {cache_directory} in {time.perf_counter() - start_time:.1f} s.")
