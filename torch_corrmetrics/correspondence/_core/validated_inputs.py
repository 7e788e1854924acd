"""The inputs of one `update`, validated and converted to one form."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import batched
from typing import Any

import torch
from torch import Tensor

from torch_corrmetrics._engine.context import ExecutionContext, split_range
from torch_corrmetrics._memoize import Memoized
from torch_corrmetrics._metric.inputs import as_indices
from torch_corrmetrics.correspondence._core.batch_ops import gather_values, get_pair, pad_arrays, select_pairs
from torch_corrmetrics.correspondence._core.inputs import Input, MissingInputError
from torch_corrmetrics.correspondence._core.layout import read_batch
from torch_corrmetrics.geometry import Shape, as_shape

PROBABILITY_TOLERANCE = 1e-6
MIN_ZERO_PADDING_ROWS = 4  # trailing ground-truth rows (0, 0) that are taken for padding


class ValidatedInputs(Memoized):
    """The inputs of a batch of shape pairs, whichever form they were passed in.

    Its tensors are read-only, and have a leading axis of length `size`, or 1 if all pairs share them.

    Attributes:
        size: the number of pairs.
        entries: each input as a stacked tensor or a list, on the device where it was passed.
        sizes: the length of each axis, without padding.
        axes: the axes of each input.
        vectors: each input with one axis as `[batch or 1, n]`. Indices are int64 and padded with −1, the rest with 0.
        names_with_missing: the index inputs that may hold −1.
        may_synchronize: whether values may be read on the host, to skip work that only −1 or inf would need.

    Args:
        inputs: the keywords of `update`, except `index`.
        descriptions: the description of each.
        device: the device of the computation.
        validate: whether to run the checks that synchronize with the device.
        context: how the engine's operations run.
    """

    def __init__(
        self,
        inputs: Mapping[str, Any],
        descriptions: Mapping[str, Input],
        device: torch.device,
        validate: bool,
        context: ExecutionContext,
    ) -> None:
        self.entries, layout = read_batch(inputs, descriptions)
        self.size, self.sizes, self.axes = layout
        self.input_names = tuple(inputs)
        self.descriptions = descriptions
        self.device = device
        self.validate = validate
        self.context = context
        self.may_synchronize = validate or device.type == "cpu"
        self.vectors: dict[str, Tensor] = {}
        if not self.size:
            return
        for name in self.entries:
            if len(self.axes[name]) == 1 and descriptions[name].kind != "shape":
                self.vectors[name] = self._read_vectors(name)
        if "corr_a" in inputs and "corr_a" not in self.entries:
            self.entries["corr_a"] = self.vectors["corr_a"] = self._make_identity_truth()
        self.names_with_missing = self._validate_indices()

    def __contains__(self, name: str) -> bool:
        return name in self.entries or name in self.vectors

    def item(self, name: str, pair: int) -> Tensor:
        """Return one pair's array, without padding. `dist_a` is not moved to the batch's device."""
        array = get_pair(self.vectors[name] if name in self.vectors else self.entries[name], pair)
        for dimension, axis in enumerate(self.axes[name]):
            length = self.get_length(axis, pair)
            if array.shape[dimension] != length:
                array = (array.narrow_copy if array.is_sparse else array.narrow)(dimension, 0, length)
        return array if name == "dist_a" else self.move_to_device(array)

    def shapes(self, name: str) -> list[Shape]:
        """Return `"shape_a"` or `"shape_b"` as one `Shape` per pair, or one for all."""
        return self.get_or_compute(ValidatedInputs._create_shapes, name)

    def require_any(self, *names: str) -> None:
        """Raise unless one of these inputs is present."""
        if not any(name in self for name in names):
            raise MissingInputError(f"This metric needs `{'` or `'.join(names)}`, which `required_inputs` should list.")

    def split_pairs(self, names: Iterable[str], max_pair_count: int) -> Iterator[slice]:
        """Yield groups of pairs for `get_stack`: single pairs, unless these inputs are dense stacks of equal sizes."""
        can_group = self.size > 1 and all(map(self._is_uniform_stack, names))
        return split_range(slice(0, self.size), max_pair_count if can_group else 1)

    def get_stack(self, name: str, pairs: slice) -> Tensor:
        """Return the arrays of some pairs as `[pairs or 1, …]`, padded with 0 along their first axis if that varies.

        Their other axes must have equal lengths. `dist_a` is not moved to the batch's device.
        """
        entry = self.entries[name]
        axis_sizes = [select_pairs(self.sizes[axis], pairs) for axis in self.axes[name]]
        if not isinstance(entry, Tensor) or entry.is_sparse:
            pair_indices = range(pairs.start, pairs.stop) if self.count_distinct(name) > 1 else [0]
            return pad_arrays([self.item(name, pair_index) for pair_index in pair_indices])
        stack = select_pairs(entry, pairs)
        for dimension, sizes in enumerate(axis_sizes, start=1):
            if stack.shape[dimension] != max(sizes):
                stack = stack.narrow(dimension, 0, max(sizes))
        if name != "dist_a":
            stack = self.move_to_device(stack)
        if len(axis_sizes[0]) > 1:
            is_padding = self.get_identity(self.axes[name][0])[pairs, : stack.shape[1], None] < 0
            stack = torch.where(is_padding, stack.new_zeros(()), stack)
        return stack

    def count_distinct(self, name: str) -> int:
        """Return `size`, or 1 if all pairs share this input and its sizes."""
        return max([len(self.entries[name]), *(len(self.sizes[axis]) for axis in self.axes[name])])

    def get_length(self, axis: str, pair_index: int) -> int:
        """Return the length of an axis, such as `"n_a"`, in one pair."""
        return get_pair(self.sizes[axis], pair_index)

    def get_lengths(self, axis: str) -> Tensor:
        """Return the lengths of an axis as `[batch or 1, 1]`."""
        return torch.tensor(self.sizes[axis]).to(self.device, non_blocking=True).unsqueeze(1)

    def get_identity(self, axis: str) -> Tensor:
        """Return the indices along an axis as `[batch or 1, n]`, padded with −1."""
        return self.get_or_compute(ValidatedInputs._create_identity, axis)

    def get_true_overlap(self, mask_name: str) -> Tensor:
        """Return which vertices are over 0.5 in `"mask_a"` or `"mask_b"`."""
        mask = self.vectors[mask_name]
        return mask if mask.dtype == torch.bool else mask > 0.5

    def get_predicted_overlap(self, scores_name: str, threshold: float) -> Tensor:
        """Return which vertices score at least `threshold` in `"overlap_ab"` or `"overlap_ba"`."""
        scores = self.vectors[scores_name].double()  # a comparison in float32 would round the threshold
        if self.validate:
            minimum, maximum = torch.stack(scores.aminmax()).tolist()
            if math.isnan(maximum):
                _check_not_nan(scores_name, scores)
            if 0 < threshold < 1 and (minimum < -PROBABILITY_TOLERANCE or maximum > 1 + PROBABILITY_TOLERANCE):
                raise ValueError(
                    f"`{scores_name}` must lie between 0 and 1 for the threshold {threshold}, but ranges from "
                    f"{minimum:.4g} to {maximum:.4g}. If it holds logits, apply a sigmoid."
                )
        if threshold > 0:
            return scores >= threshold
        return (scores >= threshold) & (self.get_identity(self.axes[scores_name][0]) >= 0)

    def move_to_device(self, values: Tensor) -> Tensor:
        """Return `values` on the batch's device."""
        if values.device == self.device:
            return values
        # Pageable memory has been read when the call returns, so that copy needs no synchronization.
        is_pageable = values.is_cpu and not values.is_sparse and not values.is_pinned()
        return values.to(self.device, non_blocking=is_pageable)

    def _create_shapes(self, name: str) -> list[Shape]:
        self.require_any(name)
        (axis,) = self.axes[name]
        shapes = []
        for pair_index in range(self.count_distinct(name)):
            shape = get_pair(self.entries[name], pair_index)
            vertex_count = self.get_length(axis, pair_index)
            if shape.n_vertices != vertex_count:
                shape = replace(shape, vertices=shape.vertices[:vertex_count])
            shapes.append(as_shape(name, shape, self.device))
        return shapes

    def _create_identity(self, axis: str) -> Tensor:
        indices = torch.arange(max(self.sizes[axis]), device=self.device).unsqueeze(0)
        return indices.where(indices < self.get_lengths(axis), -1) if len(self.sizes[axis]) > 1 else indices

    def _is_uniform_stack(self, name: str) -> bool:
        entry = self.entries.get(name)
        is_dense_stack = isinstance(entry, Tensor) and not entry.is_sparse
        return is_dense_stack and all(len(self.sizes[axis]) == 1 for axis in self.axes[name])

    def _read_vectors(self, name: str) -> Tensor:
        entry = self.entries[name]
        kind = self.descriptions[name].kind
        (axis,) = self.axes[name]
        sizes = self.sizes[axis]
        fill_value = -1 if kind == "indices" else 0

        def convert_array(array: Tensor) -> Tensor:
            array = self.move_to_device(array)
            return as_indices(name, array, self.validate) if kind == "indices" and array.dtype != torch.int64 else array

        if isinstance(entry, Tensor):
            vectors = convert_array(entry)
        else:
            vectors = pad_arrays(list(map(convert_array, entry)), fill_value)
        if vectors.shape[1] > max(sizes):
            vectors = vectors[:, : max(sizes)]
        if len(sizes) > 1:
            vectors = vectors.where(self.get_identity(axis) >= 0, vectors.new_full((), fill_value))
        if self.validate and kind == "mask" and vectors.is_floating_point():
            _check_not_nan(name, vectors)
        return vectors if vectors.shape[1] else vectors.new_full((1, 1), fill_value)

    def _make_identity_truth(self) -> Tensor:
        if "corr_b" in self.vectors:
            return self.vectors["corr_b"]
        if "n_b" not in self.sizes:
            raise ValueError("corr_a='identity' needs a map or `shape_b`, which give the vertex count of B.")
        for pair_index in range(self.size if "n_a" in self.sizes else 0):
            n_a = self.get_length("n_a", pair_index)
            n_b = self.get_length("n_b", pair_index)
            if n_a < n_b:
                raise ValueError(f"`corr_a` is the identity, but A has {n_a} vertices and B has {n_b}.")
        return self.get_identity("n_b")

    def _validate_indices(self) -> set[str]:
        """Check the index inputs if `validate` is set, and return those that may hold −1."""
        names = [name for name in self.vectors if self.descriptions[name].kind == "indices"]
        if not names or not self.may_synchronize:
            return set(names)
        statistics = [extreme for name in names for extreme in self.vectors[name].aminmax(keepdim=True)]
        if self.validate and "corr_b" in names and max(self.sizes["m"]) >= MIN_ZERO_PADDING_ROWS:
            statistics += [self._get_last_rows("corr_a"), self._get_last_rows("corr_b")]
        (values,) = torch.cat(statistics, 1).tolist()  # one transfer for all, since each synchronizes

        names_with_missing = set()
        for position, name in enumerate(names):
            minimum, maximum = values[2 * position : 2 * position + 2]
            min_vertex_count = min(self.sizes.get(self.descriptions[name].target_axis, (math.inf,)))
            if self.validate and (minimum < -1 or maximum >= min_vertex_count):
                self._check_index_range(name)
            if minimum < 0:
                names_with_missing.add(name)
        if len(values) > 2 * len(names):
            self._check_zero_padding(values[2 * len(names) :])
        return names_with_missing

    def _get_last_rows(self, name: str) -> Tensor:
        """Return each pair's last `MIN_ZERO_PADDING_ROWS` indices, all in one row. Fewer are padded with −1."""
        indices = self.vectors[name]
        if len(self.sizes["m"]) == 1:
            return indices[:, -MIN_ZERO_PADDING_ROWS:].reshape(1, -1)
        positions = self.get_lengths("m") + torch.arange(-MIN_ZERO_PADDING_ROWS, 0, device=self.device)
        return gather_values(indices, positions, has_missing=True).where(positions >= 0, -1).view(1, -1)

    def _check_zero_padding(self, last_rows: list[int]) -> None:
        """Raise if a pair's ground truth ends in rows (0, 0). `last_rows` are those of `corr_a`, then of `corr_b`."""
        ends_in_zeros = [not any(indices) for indices in batched(last_rows, MIN_ZERO_PADDING_ROWS)]
        if not any(ends_in_zeros):
            return
        flags_a = ends_in_zeros[: len(self.vectors["corr_a"])]
        flags_b = ends_in_zeros[len(flags_a) :]
        for pair_index in range(self.size):
            if get_pair(flags_a, pair_index) and get_pair(flags_b, pair_index):
                pair_note = f" of pair {pair_index}" if self.size > 1 else ""
                raise ValueError(
                    f"The last {MIN_ZERO_PADDING_ROWS} or more rows of `corr_a` and `corr_b`{pair_note} are all "
                    "(0, 0), which would be scored as ground truth. Instead pad with −1, as "
                    "`pad_sequence(..., padding_value=-1)` does."
                )

    def _check_index_range(self, name: str) -> None:
        indices = self.vectors[name]
        axis = self.descriptions[name].target_axis
        is_invalid = indices < -1
        if axis in self.sizes:
            is_invalid = is_invalid | (indices >= self.get_lengths(axis))
        if not is_invalid.any():  # the largest index belongs to a larger shape
            return
        pair_index, position = is_invalid.nonzero()[0].tolist()
        pair_indices = get_pair(indices, pair_index)
        message = f"`{name}` must hold vertices of {axis[-1].upper()}"
        hint = ""
        if axis in self.sizes:
            vertex_count = self.get_length(axis, pair_index)
            message += f", from 0 to {vertex_count - 1},"
            if pair_indices.max() == vertex_count:
                hint = " It looks 1-based: subtract 1, or read it with load_indices(path, base=1)."
        pair_note = f" of pair {pair_index}" if self.size > 1 else ""
        raise ValueError(f"{message} or −1, but holds {int(pair_indices[position])} at [{position}]{pair_note}.{hint}")


def _check_not_nan(name: str, vectors: Tensor) -> None:
    if math.isnan(vectors.max()):
        raise ValueError(f"`{name}` must not hold NaN, but does at vertex {vectors.isnan().nonzero()[0, 1].item()}.")
