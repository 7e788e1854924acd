"""Reading the ground truth of a pair, with errors that name the file."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from torch_corrmetrics._distributed.communicator import Communicator
from torch_corrmetrics.cli import format_flag
from torch_corrmetrics.cli.maps.index_reader import IndexReader
from torch_corrmetrics.cli.maps.pair_files import IDENTITY, MASK_INPUTS, TRUTH_INDEX_INPUTS, PairFiles, Sources
from torch_corrmetrics.cli.maps.shape_cache import ShapeCache
from torch_corrmetrics.io.indices import PANDAS_HEADER_HINT, may_have_pandas_header

MAX_CACHED_FILES = 256


class TruthReader:
    """Reads the ground truth and the masks.

    Attributes:
        indices: the reader of the index files.
    """

    def __init__(self, base: str, shapes: ShapeCache) -> None:
        self.indices = IndexReader("ground truths", "--corr-base ", base, shapes, MAX_CACHED_FILES)
        self._shapes = shapes

    def infer_base(self, pairs: Sequence[PairFiles], communicator: Communicator) -> None:
        """Infer the base from the pairs of all ranks, unless it is given. This is a collective."""
        shapes_by_source = {
            source: pair.get_shape_path(name)
            for pair in pairs
            for name, source in pair.truth.items()
            if name in TRUTH_INDEX_INPUTS and source is not IDENTITY
        }
        self.indices.infer_base(shapes_by_source.items(), communicator)

    def read(self, pair: PairFiles) -> dict[str, Tensor]:
        """Return the masks and, if there is a ground truth, both `corr_a` and `corr_b`."""
        masks = read_vertex_values(pair, pair.truth, MASK_INPUTS, self._shapes)
        return self.read_indices(pair) | masks if "corr_a" in pair.truth else masks

    def read_indices(self, pair: PairFiles) -> dict[str, Tensor]:
        """Return `corr_a` and `corr_b`, and `corr_a_sym` if the pair has one."""
        row_count = self._check_row_counts(pair)
        truth = {name: torch.arange(row_count) for name in ("corr_a", "corr_b")}  # for a side that has no file
        for name in TRUTH_INDEX_INPUTS:
            if pair.truth.get(name, IDENTITY) is not IDENTITY:
                truth[name] = self.indices.read_vertices(pair.truth[name], pair.get_shape_path(name))
        if "cross_category" in pair.truth:
            unit = f"rows in {pair.truth['corr_b'].name}"
            rows = self.indices.read_indices(pair.truth["cross_category"], len(truth["corr_b"]), unit)
            truth["corr_b"] = truth["corr_b"][rows].where(rows >= 0, -1)
        # If only one side had a header, the row counts would differ. In a 1-based file, the extra row is unmatched.
        is_first_row_scored = "corr_b" in pair.truth and truth["corr_a"][0] == 0
        if is_first_row_scored and all(may_have_pandas_header(pair.truth[name].name) for name in ("corr_a", "corr_b")):
            raise ValueError(
                f"{pair.truth['corr_a'].name} begins with 0, as {pair.truth['corr_b'].name} does. {PANDAS_HEADER_HINT}."
            )
        return truth

    def _check_row_counts(self, pair: PairFiles) -> int:
        """Return the row count of the ground truth, on which all its parts must agree."""
        vertex_count_a = self._shapes.count_vertices(pair.shape_a)
        vertex_count_b = self._shapes.count_vertices(pair.shape_b)
        sources = {name: pair.truth[name] for name in TRUTH_INDEX_INPUTS if name in pair.truth}
        if "cross_category" in pair.truth:  # it selects the rows of `corr_b`
            sources["corr_b"] = pair.truth["cross_category"]
        row_counts: dict[str, tuple[int, str]] = {}  # each with its description
        for name, source in sources.items():
            if source is IDENTITY:
                # A smaller B can be the first vertices of A, but a map from A covers all of A.
                count = vertex_count_a if "corr_b" in sources else min(vertex_count_a, vertex_count_b)
                description = f"The ground truth is the identity, and A, {pair.shape_a}, has {vertex_count_a} vertices"
            else:
                count = len(self.indices.load_raw(source).indices)
                description = f"{source.name} has {count} entries"
            row_counts[name] = (count, description)
        expected_count, expected_description = row_counts["corr_a"]
        if "corr_b" not in sources:
            description = f"B, {pair.shape_b}, has {vertex_count_b} vertices and there is no file for B's side"
            if expected_count == vertex_count_a and sources["corr_a"] is not IDENTITY:
                description += ". If it maps from A to B, pass it as --corr-b, with --corr-a identity"
            row_counts["corr_b"] = (vertex_count_b, description)
        for count, description in row_counts.values():
            if count != expected_count:
                raise ValueError(f"{expected_description}, but {description}.")
        return expected_count


def read_vertex_values(
    pair: PairFiles, sources: Sources, names: Iterable[str], shapes: ShapeCache
) -> dict[str, Tensor]:
    """Read those of the inputs `names` that have a source. Each must have one value per vertex."""
    vectors = {}
    for name in names:
        if name not in sources:
            continue
        values = sources[name].read_indices()
        shape = pair.get_shape_path(name)
        vertex_count = shapes.count_vertices(shape)
        if not isinstance(values, np.ndarray) or np.squeeze(values).shape != (vertex_count,):
            raise ValueError(
                f"{format_flag(name)} {sources[name].name} must have a value for each of the {vertex_count} vertices "
                f"of {shape}, but has the shape {list(values.shape)}."
            )
        vectors[name] = torch.from_numpy(values.astype(np.float64).ravel())
    return vectors
