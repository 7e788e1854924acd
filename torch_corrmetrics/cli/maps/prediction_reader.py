"""Reading one method's predictions, in any form, as the inputs of `CorrespondenceEvaluator.update`."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from torch_corrmetrics import functional
from torch_corrmetrics._distributed.communicator import Communicator
from torch_corrmetrics._metric.inputs import as_tensor
from torch_corrmetrics.cli import format_flag
from torch_corrmetrics.cli.maps.array_sources import ArraySource
from torch_corrmetrics.cli.maps.index_reader import IndexReader, is_barycentric
from torch_corrmetrics.cli.maps.options import MethodFormat
from torch_corrmetrics.cli.maps.pair_files import OVERLAP_INPUTS, PairFiles, Sources
from torch_corrmetrics.cli.maps.shape_cache import ShapeCache
from torch_corrmetrics.cli.maps.truth_reader import read_vertex_values
from torch_corrmetrics.io.errors import translate_read_errors
from torch_corrmetrics.io.indices import PANDAS_HEADER_HINT, may_have_pandas_header

# The input of `update` that the map file becomes. The form "features" has no map file.
MAP_INPUTS = {
    "indices": "p2p21",
    "barycentric": "barycentric_ba",
    "points": "points_ba",
    "soft": "soft_perm_ba",
    "fmap": "fmap12",
    "fmap_adjoint": "fmap12",
}
FUNCTIONAL_FORMS = ("fmap", "fmap_adjoint")
DERIVED_FORMS = ("features", *FUNCTIONAL_FORMS)  # the values of the evaluator's `map_from`
SHAPE_ARRAY_PREFIXES = ("feat", "evecs", "evals")
MAX_CACHED_INDICES = 2**24  # of the maps that are read to infer their base, over all methods
MAX_CACHED_SHAPE_ARRAYS = 8


class PredictionReader:
    """Reads the predictions of one method.

    Args:
        method: its name.
        method_format: the values of `--form` and `--base`.
        first_pair: the dataset's first pair, from which the form is detected. It is the same on all ranks.
        shapes: the shapes that the predictions refer to.
        device: where features and functional maps are converted to vertex maps.

    Attributes:
        form: a key of `MAP_INPUTS`, or "features".
        indices: the reader of the map files, or None if they contain no indices.
        input_names: the inputs that the predictions provide, including a `p2p21` that is derived from them.
    """

    def __init__(
        self, method: str, method_format: MethodFormat, first_pair: PairFiles, shapes: ShapeCache, device: torch.device
    ) -> None:
        self._method = method
        self._shapes = shapes
        self._device = device
        self._read_shape_array = lru_cache(MAX_CACHED_SHAPE_ARRAYS)(ArraySource.read_values)
        method_count = len(first_pair.predictions)
        option_scope = f"{method}=" if method_count > 1 else ""
        sources = first_pair.predictions[method]
        _check_sources(sources)
        self.form = self._detect_form(first_pair, method_format.form, f"--form {option_scope}")
        self.indices = None
        if self.form == "indices" or (
            self.form == "barycentric" and not scipy.sparse.issparse(sources["map"].read_indices())
        ):
            description = f"maps of {method}" if method_count > 1 else "maps"
            cache_size = max(MAX_CACHED_INDICES // (shapes.count_vertices(first_pair.shape_b) * method_count), 2)
            self.indices = IndexReader(description, f"--base {option_scope}", method_format.base, shapes, cache_size)

        self._array_names = [
            f"{prefix}_{side}" for prefix in SHAPE_ARRAY_PREFIXES for side in "ab" if f"{prefix}_a" in sources
        ]
        if self.form not in FUNCTIONAL_FORMS and method_count > 1:  # eigenpairs for all methods concern only some
            self._array_names = [name for name in self._array_names if name.startswith("feat")]
        self.input_names = {*self._array_names, *(name for name in OVERLAP_INPUTS if name in sources)}
        if self.form in MAP_INPUTS:
            self.input_names.add(MAP_INPUTS[self.form])
        if self.form in FUNCTIONAL_FORMS and "reverse_map" in sources:
            self.input_names.add("fmap21")
        if self.form != "points" and (self.form not in FUNCTIONAL_FORMS or "evecs_a" in sources):
            self.input_names.add("p2p21")
            if "reverse_map" in sources or self.form == "features":
                self.input_names.add("p2p12")

    def get_map_inputs(self) -> list[str]:
        """Return the inputs from which the vertex map is read or derived."""
        if self.form == "features":
            return ["feat_a", "feat_b"]
        return ["fmap12", "evecs_a", "evecs_b"] if self.form in FUNCTIONAL_FORMS else [MAP_INPUTS[self.form]]

    def infer_base(self, pairs: Sequence[PairFiles], communicator: Communicator) -> None:
        """Infer the base from the pairs of all ranks, unless it is given. This is a collective."""
        if self.indices is not None:
            sources = [
                (source, pair.get_shape_path(name))
                for pair in pairs
                for name, source in pair.predictions[self._method].items()
                if name in ("map", "reverse_map")
            ]
            self.indices.infer_base(sources, communicator)

    def read(self, pair: PairFiles, with_reverse: bool = False) -> dict[str, Any]:
        """Return the inputs for `update`. `with_reverse` adds `p2p12`."""
        sources = pair.predictions[self._method]
        inputs: dict[str, Any] = read_vertex_values(pair, sources, OVERLAP_INPUTS, self._shapes)
        for name in self._array_names:
            inputs[name] = self._read_per_shape(name, sources[name], pair.get_shape_path(name))
        if "map" in sources:
            inputs[MAP_INPUTS[self.form]] = self._read_map(sources["map"], pair)
        if self.form == "soft":
            inputs["p2p21"] = _find_row_maxima(inputs["soft_perm_ba"])
        if "fmap21" in self.input_names:
            inputs["fmap21"] = self._read_map(sources["reverse_map"], pair)
        if with_reverse:
            inputs["p2p12"] = self.read_vertex_map(self._reverse_pair(pair))
        return inputs

    def read_hard_map(self, pair: PairFiles) -> dict[str, Any]:
        """Return the prediction as exactly one of `p2p21`, `barycentric_ba` and `points_ba`, for figures."""
        inputs = self.read(pair)
        for name in ("p2p21", "barycentric_ba", "points_ba"):
            if name in inputs:
                return {name: inputs[name]}
        with translate_read_errors(pair.get_prediction_name(self._method)):
            if self.form == "features":
                return {"p2p21": functional.nearest_map(inputs["feat_a"], inputs["feat_b"], metric="cosine")}
            eigenvectors = (inputs["evecs_a"], inputs["evecs_b"])
            return {"p2p21": functional.point_map(inputs["fmap12"], *eigenvectors, adjoint=self.form == "fmap_adjoint")}

    def read_vertex_map(self, pair: PairFiles) -> Any:
        """Return the prediction as `[n_b]` vertex indices."""
        hard_map = self.read_hard_map(pair)
        with translate_read_errors(pair.get_prediction_name(self._method)):
            if "barycentric_ba" in hard_map:
                return functional.snap_to_vertices(hard_map["barycentric_ba"], self._shapes.get_faces(pair.shape_a))
            if "points_ba" in hard_map:
                return functional.nearest_map(self._shapes.get_shape_a(pair.shape_a).vertices, hard_map["points_ba"])
        return hard_map["p2p21"]

    def _detect_form(self, pair: PairFiles, form: str, option_prefix: str) -> str:
        sources = pair.predictions[self._method]
        if "map" not in sources:
            return "features"
        if form != "auto":
            return form
        array = sources["map"].read_indices()
        if scipy.sparse.issparse(array):
            raise ValueError(
                f"{sources['map'].name} is a sparse matrix, which may be a barycentric or a soft map. "
                f"Pass {option_prefix}barycentric or {option_prefix}soft."
            )
        if array.ndim != 2 or min(array.shape) <= 2:
            return "indices"
        vertex_counts = {self._shapes.count_vertices(path) for path in (pair.shape_a, pair.shape_b)}
        # One extra row may be pandas' numeric header, which only the table reader detects.
        has_row_per_vertex = not vertex_counts.isdisjoint({len(array), len(array) - 1})
        if has_row_per_vertex and is_barycentric(array):
            return "barycentric"
        if has_row_per_vertex and array.shape[1] == 3:
            return "points"
        if has_row_per_vertex and array.shape[1] in vertex_counts:
            return "soft"
        if "evecs_a" in sources:
            return "fmap"
        raise ValueError(
            f"{sources['map'].name} has the shape {list(array.shape)}, but a map from {pair.shape_b} has one row for "
            f"each of its {self._shapes.count_vertices(pair.shape_b)} vertices, with 1 index, 3 coordinates, 4 "
            "barycentric values or one weight per vertex of A. A functional map needs the shapes' eigenvectors."
        )

    def _read_map(self, source: ArraySource, pair: PairFiles) -> Any:
        if self.indices is not None:
            raw = self.indices.load_raw(source)
            if (raw.weights is None) != (self.form == "indices"):
                content = "one index" if raw.weights is None else "a face and three weights"
                raise ValueError(f"{source.name} has {content} per row, but the form of the maps is {self.form}.")
            self._check_row_count(source, len(raw.indices), pair)
            return self.indices.read(source, pair.shape_a)
        values = source.read_values()
        if values.ndim != 2:
            raise ValueError(
                f"{source.name} must be a matrix for --form {self.form}, but has the shape {list(values.shape)}."
            )
        if self.form not in FUNCTIONAL_FORMS:
            self._check_row_count(source, values.shape[0], pair)
        return values if scipy.sparse.issparse(values) else as_tensor(source.name, values).to(self._device)

    def _check_row_count(self, source: ArraySource, row_count: int, pair: PairFiles) -> None:
        vertex_count_b = self._shapes.count_vertices(pair.shape_b)
        if row_count == vertex_count_b:
            return
        message = f"{source.name} has {row_count} entries, but B, {pair.shape_b}, has {vertex_count_b} vertices."
        if row_count == self._shapes.count_vertices(pair.shape_a):
            message += (
                f" It fits {pair.shape_a}, so it may go from A to B: swap the shapes, or a pattern's {{a}} and {{b}}."
            )
        if row_count == vertex_count_b + 1 and may_have_pandas_header(source.name):
            message += f" {PANDAS_HEADER_HINT}."
        raise ValueError(message)

    def _read_per_shape(self, name: str, source: ArraySource, shape: Path) -> Tensor:
        """Read eigenvalues `[k]`, or features or eigenvectors `[n, c]`. Batch axes of length 1 are removed."""
        values = self._read_shape_array(source)
        if scipy.sparse.issparse(values):
            raise ValueError(f"{source.name} must be dense for `{name}`, but is a sparse matrix.")
        if name.startswith("evals"):
            values = np.atleast_1d(np.squeeze(values))
        else:
            values = values[0] if values.ndim == 3 and len(values) == 1 else values
            vertex_count = self._shapes.count_vertices(shape)
            if values.ndim != 2 or len(values) != vertex_count:
                raise ValueError(
                    f"{source.name} must have a row for each of the {vertex_count} vertices of {shape}, "
                    f"but has the shape {list(values.shape)}."
                )
        return as_tensor(source.name, values).to(self._device)

    def _reverse_pair(self, pair: PairFiles) -> PairFiles:
        """Return the files of the map from A to B."""
        sources = pair.predictions[self._method]
        opposites = {"map": "reverse_map", "reverse_map": "map"}
        for prefix in SHAPE_ARRAY_PREFIXES:
            opposites |= {f"{prefix}_a": f"{prefix}_b", f"{prefix}_b": f"{prefix}_a"}
        reversed_sources = {opposites[name]: source for name, source in sources.items() if name in opposites}
        return PairFiles(pair.shape_b, pair.shape_a, {}, {self._method: reversed_sources})


def _check_sources(sources: Sources) -> None:
    for prefix in SHAPE_ARRAY_PREFIXES:
        if (f"{prefix}_a" in sources) != (f"{prefix}_b" in sources):
            raise ValueError(f"{format_flag(prefix)}-a and {format_flag(prefix)}-b must be given together.")
    if "map" not in sources and ("feat_a" not in sources or "reverse_map" in sources):
        raise ValueError("Missing argument 'MAP'. Pass a map, or only features as --feat-a and --feat-b.")


def _find_row_maxima(soft_map: Any) -> Tensor:
    """Return the column of each row's largest weight, or −1 for a row without a positive weight."""
    if scipy.sparse.issparse(soft_map):
        columns = torch.from_numpy(np.ravel(soft_map.argmax(axis=1)).astype(np.int64))
        return columns.where(torch.from_numpy(np.ravel(soft_map.sum(axis=1)) > 0), -1)
    maxima, columns = soft_map.max(dim=1)
    return columns.where(maxima > 0, -1)
