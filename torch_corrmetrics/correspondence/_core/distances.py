"""Geodesic distances on the shapes A of a batch, from their meshes or from `dist_a`."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from torch_corrmetrics._engine.context import split_range
from torch_corrmetrics._metric.matrices import check_complete
from torch_corrmetrics._metric.table import concatenate
from torch_corrmetrics.correspondence._core.batch_ops import gather_values, get_pair, select_pairs
from torch_corrmetrics.correspondence._core.layout import Sizes
from torch_corrmetrics.geometry import Surface

# Fixed block sizes, since querying a GPU's free memory takes longer than reading a matrix.
CPU_SCAN_BYTES = 4 * 2**20
GPU_SCAN_BYTES = 128 * 2**20
MIN_SEPARATE_SCAN_ENTRIES = 2**16  # on a CPU, one pass per matrix of this size beats two passes over the stack
INTEGER_DTYPES = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # by item size


class Distances(Protocol):
    """Distances on the shapes A of a batch.

    Attributes:
        is_finite: True if all distances are known to be finite.
        has_positive_diameter: True if every diameter is known to be positive.
    """

    is_finite: bool
    has_positive_diameter: bool

    @property
    def diameter(self) -> Tensor:
        """The largest finite distance, as `[batch or 1, 1]`."""

    def measure(self, sources: Tensor, targets: Tensor, has_missing: bool) -> Tensor:
        """Return float64 distances between `[batch or 1, m]` vertices. With `has_missing`, −1 gives any value."""


class SurfaceDistances:
    """The `Distances` along the surfaces of meshes: one surface per pair, or one for all."""

    is_finite = False
    has_positive_diameter = False

    def __init__(self, surfaces: Sequence[Surface]) -> None:
        self.surfaces = surfaces

    @cached_property
    def diameter(self) -> Tensor:
        return torch.stack([surface.diameter for surface in self.surfaces]).unsqueeze(1)

    def measure(self, sources: Tensor, targets: Tensor, has_missing: bool) -> Tensor:
        sources, targets = torch.broadcast_tensors(sources, targets)
        if has_missing:  # a missing pair becomes (0, 0), which needs no search
            is_present = (sources | targets) >= 0
            sources = sources * is_present
            targets = targets * is_present
        if len(self.surfaces) == 1:
            return self.measure_pair(0, sources.flatten(), targets.flatten()).view(sources.shape)
        pair_indices = range(len(self.surfaces))
        return torch.stack([self.measure_pair(i, get_pair(sources, i), get_pair(targets, i)) for i in pair_indices])

    def measure_pair(self, pair_index: int, sources: Tensor, targets: Tensor) -> Tensor:
        """Return the distances between two vectors of one pair's vertices."""
        return get_pair(self.surfaces, pair_index).distance(sources, targets)


class MatrixDistances:
    """The `Distances` in the caller's `dist_a`, which is indexed on its own device.

    Args:
        matrices: a stack or a list, with one matrix per pair or one for all.
        sizes: their sizes without padding.
        device: the device of the results.
        validate: whether `check_values` rejects NaN, negative values and incomplete matrices.
    """

    def __init__(self, matrices: Tensor | list[Tensor], sizes: Sizes, device: torch.device, validate: bool) -> None:
        if isinstance(matrices, list) and len(matrices) == 1:
            matrices = matrices[0].unsqueeze(0)
        elif isinstance(matrices, Tensor) and matrices.stride(0) == 0:
            matrices = matrices[:1]
        self.matrices = matrices
        self.sizes = sizes
        self.device = device
        self.validate = validate
        self.is_finite = False
        self.has_positive_diameter = False
        if isinstance(matrices, Tensor) and matrices.shape[1:] == sizes * 2:
            self._unpadded_stacks = [matrices]
        else:
            self._unpadded_stacks = [self._get_unpadded(index) for index in range(max(len(matrices), len(sizes)))]
        self._extremes: Tensor | None = None

    def start_scan(self) -> Tensor:
        """Return `[batch or 1, 2]`: each matrix's `_compute_extremes`. This does not synchronize."""
        if self._extremes is None:
            self._extremes = concatenate(list(map(_compute_extremes, self._unpadded_stacks)))
        return self._extremes

    def check_values(self) -> None:
        """Raise for invalid distances, if `validate` is set."""
        if self.validate:
            self.diameter  # noqa: B018  (the pass that finds it also checks the values)
            for stack in self._unpadded_stacks:
                check_complete("dist_a", stack, self.is_finite)

    @cached_property
    def diameter(self) -> Tensor:
        if self.validate or self._unpadded_stacks[0].is_cpu:
            extremes = self.start_scan()
            if all(math.copysign(1, minimum) > 0 and 0 < maximum < math.inf for minimum, maximum in extremes.tolist()):
                self.is_finite = True
                self.has_positive_diameter = True
                return self._convert_distances(extremes[:, 1:])
        maxima = concatenate([self._find_finite_maxima(stack) for stack in self._unpadded_stacks])
        return self._convert_distances(maxima).unsqueeze(1)

    def measure(self, sources: Tensor, targets: Tensor, has_missing: bool) -> Tensor:
        if isinstance(self.matrices, Tensor):
            return self._gather_entries(self.matrices, sources, targets, has_missing)
        pair_distances = []
        for pair_index, matrix in enumerate(self.matrices):
            pair = slice(pair_index, pair_index + 1)
            rows = select_pairs(sources, pair)
            columns = select_pairs(targets, pair)
            pair_distances.append(self._gather_entries(matrix.unsqueeze(0), rows, columns, has_missing))
        return torch.cat(pair_distances)

    def measure_pair(self, pair_index: int, sources: Tensor, targets: Tensor) -> Tensor:
        """Return the distances between two vectors of one pair's vertices."""
        stack = self._get_unpadded(pair_index)
        return self._gather_entries(stack, sources.unsqueeze(0), targets.unsqueeze(0), has_missing=False)[0]

    def _get_unpadded(self, pair_index: int) -> Tensor:
        """Return one pair's matrix as `[1, n_a, n_a]`."""
        n_a = get_pair(self.sizes, pair_index)
        return get_pair(self.matrices, pair_index)[None, :n_a, :n_a]

    def _gather_entries(self, stack: Tensor, rows: Tensor, columns: Tensor, has_missing: bool) -> Tensor:
        pair_count, n_a, _ = stack.shape
        if stack.device != self.device:
            rows = rows.to(stack.device)
            columns = columns.to(stack.device)
        if stack.is_contiguous():  # a flat index is several times faster
            entries = gather_values(stack.view(pair_count, n_a * n_a), columns.add(rows, alpha=n_a), has_missing)
        else:
            entries = stack[torch.arange(pair_count, device=stack.device).unsqueeze(1), rows, columns]
        return self._convert_distances(entries)

    def _convert_distances(self, distances: Tensor) -> Tensor:
        if distances.device != self.device:  # MPS has no float64, so move first
            distances = distances.to(self.device)
        return distances.double()

    def _find_finite_maxima(self, stack: Tensor) -> Tensor:
        """Return each matrix's largest finite entry. Without `validate`, this does not synchronize."""
        pair_count, n_a, _ = stack.shape
        scan_bytes = GPU_SCAN_BYTES if stack.is_cuda else CPU_SCAN_BYTES
        block_maxima = []
        for rows in split_range(slice(0, n_a), scan_bytes // (pair_count * n_a * stack.itemsize)):
            block = stack[:, rows]
            if self.validate and not block.amin() >= 0:
                pair_index, row, column = (~(block >= 0)).nonzero()[0].tolist()
                raise ValueError(
                    f"`dist_a` must hold distances of 0 or more (inf between components), but holds "
                    f"{block[pair_index, row, column].item()} at [{rows.start + row}, {column}]."
                )
            block_maxima.append(block.nan_to_num(nan=math.nan, posinf=0).amax((1, 2)))
        return block_maxima[0] if len(block_maxima) == 1 else torch.stack(block_maxima).amax(0)


def _compute_extremes(stack: Tensor) -> Tensor:
    """Return `[batch, 2]`: each matrix's least and greatest entry, in the order of their bits as signed integers.

    Integers compare faster than floats. The least entry has its sign bit set if any entry has. Otherwise the greatest
    entry is the maximum, or NaN if any entry is.
    """
    bits = stack.view(INTEGER_DTYPES[stack.itemsize]) if stack.is_floating_point() else stack
    if bits.stride(1) == 1:
        bits = bits.mT
    if len(bits) == 1:
        extremes = torch.stack(bits.aminmax())
    elif bits.is_cpu and bits[0].numel() >= MIN_SEPARATE_SCAN_ENTRIES:
        extremes = torch.stack([extreme for matrix in bits for extreme in matrix.aminmax()])
    else:
        extremes = torch.stack([bits.amin((1, 2)), bits.amax((1, 2))], dim=1)
    return extremes.view(stack.dtype).view(-1, 2)
