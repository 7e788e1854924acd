"""Reading a group of index files that share one base."""

from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from torch_corrmetrics import functional
from torch_corrmetrics._distributed.communicator import Communicator
from torch_corrmetrics.cli.maps.array_sources import ArraySource
from torch_corrmetrics.cli.maps.shape_cache import ShapeCache
from torch_corrmetrics.io.errors import translate_read_errors
from torch_corrmetrics.io.indices import (
    BARYCENTRIC_COLUMN_COUNT,
    convert_to_integers,
    convert_to_zero_based,
    has_two_columns,
    infer_index_base,
    may_have_pandas_header,
)


class RawIndices(NamedTuple):
    """The content of an index file, in the file's base."""

    indices: np.ndarray  # [n], of vertices; or of faces if there are weights
    weights: np.ndarray | None  # [n, 3], barycentric


class IndexReader:
    """Reads one method's maps, or the ground truths. One program wrote each group, so its files share their base.

    Args:
        description: of the files, in the plural, for messages.
        option_prefix: what precedes a base on the command line, such as "--base " or "--base NAME=".
        base: "0", "1" or "auto".
        shapes: the shapes that the indices refer to.
        cache_size: the number of files that stay in memory between `infer_base` and reading them.

    Attributes:
        warning: the message about the first file that seems to contradict the given base, or None.
        load_raw: returns the `RawIndices` of a source.
    """

    def __init__(self, description: str, option_prefix: str, base: str, shapes: ShapeCache, cache_size: int) -> None:
        self._description = description
        self._option_prefix = option_prefix
        self._is_base_given = base != "auto"
        self._base = int(base) if self._is_base_given else 0
        self._shapes = shapes
        self.warning: str | None = None
        self.load_raw = lru_cache(cache_size)(_load_raw_indices)

    def infer_base(self, sources: Iterable[tuple[ArraySource, Path]], communicator: Communicator) -> None:
        """Unless the base is given, infer it: some file must imply it, and none the opposite. This is a collective.

        Args:
            sources: this rank's files, each with the shape that it indexes.
            communicator: of all ranks.
        """
        if self._is_base_given:
            return
        local_examples = {}  # a file for each inferred base, as text for JSON
        for source, shape in sources:
            raw = self.load_raw(source)
            base = infer_index_base(raw.indices, self._count_elements(raw, shape), may_have_pandas_header(source.name))
            local_examples[str(base)] = source.name
        examples = {base: name for remote in communicator.gather_json(local_examples) for base, name in remote.items()}
        advice = f"Pass {self._option_prefix}0 or {self._option_prefix}1."
        if "0" in examples and "1" in examples:
            raise ValueError(f"{examples['0']} looks 0-based, but {examples['1']} looks 1-based. {advice}")
        if list(examples) == ["None"]:
            raise ValueError(
                f"Nothing shows whether {self._description} such as {examples['None']} are 0-based or 1-based. {advice}"
            )
        self._base = 1 if "1" in examples else 0

    def read(self, source: ArraySource, shape: Path) -> Tensor:
        """Return `[n]` 0-based vertex indices, or `[n, 4]` barycentric rows with 0-based face indices."""
        raw = self.load_raw(source)
        unit = "vertices" if raw.weights is None else "faces"
        indices = self.read_indices(source, self._count_elements(raw, shape), unit)
        if raw.weights is None:
            return indices
        return torch.column_stack([indices.double(), torch.from_numpy(raw.weights)])

    def read_vertices(self, source: ArraySource, shape: Path) -> Tensor:
        """Return `[n]` 0-based vertex indices. A barycentric row becomes the vertex with the largest weight."""
        rows = self.read(source, shape)
        if rows.ndim == 1:
            return rows
        with translate_read_errors(source.name):
            return cast(Tensor, functional.snap_to_vertices(rows, self._shapes.get_faces(shape)))

    def read_indices(self, source: ArraySource, count: int, unit: str) -> Tensor:
        """Return the 0-based indices of a file that refers to `count` elements, which `unit` names."""
        indices = self.load_raw(source).indices
        if self._base == 1 and self.warning is None and infer_index_base(indices, count) == 0:
            self.warning = (
                f"{source.name} looks 0-based, but is read as 1-based, where 0 means unmatched. "
                "--base sets the base of the maps, and --corr-base that of the ground truth."
            )
        with translate_read_errors(source.name):
            return convert_to_zero_based(indices, self._base, count, f"{self._option_prefix}1", unit)

    def describe_base(self) -> str:
        """Return the base and its origin, for the report."""
        return f"{self._base}-based ({'as given' if self._is_base_given else 'as the files show'})"

    def _count_elements(self, raw: RawIndices, shape: Path) -> int:
        return self._shapes.count_vertices(shape) if raw.weights is None else len(self._shapes.get_faces(shape))


def is_barycentric(array: np.ndarray) -> bool:
    """Whether an array has rows of a face index and three weights. A single row of four values is a map."""
    return array.ndim == 2 and array.shape[1] == BARYCENTRIC_COLUMN_COUNT and array.shape[0] > 1


def _load_raw_indices(source: ArraySource) -> RawIndices:
    array = source.read_indices()
    if isinstance(array, np.ndarray) and is_barycentric(array):
        if array[0].tolist() == [0, 1, 2, 3]:  # pandas' default header: these weights do not sum to 1
            array = array[1:]
        with translate_read_errors(source.name):
            return RawIndices(convert_to_integers(array[:, 0]), array[:, 1:].astype(np.float64))
    with translate_read_errors(source.name):
        if has_two_columns(array):
            raise ValueError("it has two columns. To select one, append :1 or :2 to the text file's name or pattern")
        return RawIndices(convert_to_integers(array), None)
