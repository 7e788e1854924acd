"""How much an embedding looks like a ring."""

import math
from collections.abc import Collection
from typing import Any, Literal, Unpack

import numpy as np
import torch
from torch import Tensor

from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.hashing import hash_rows
from torch_corrmetrics._engine.memory import check_fits
from torch_corrmetrics._engine.neighbors import search_neighbors
from torch_corrmetrics._engine.sorting import invert_permutation
from torch_corrmetrics._engine.space import Space, floor_to_power_of_two
from torch_corrmetrics._metric.functional import compute_stateless
from torch_corrmetrics._metric.inputs import Array, check_choice, validate_integer
from torch_corrmetrics._metric.results import TooFewSamplesError
from torch_corrmetrics._metric.table import Table
from torch_corrmetrics.reconstruction._core.base import AligningMetric
from torch_corrmetrics.reconstruction._core.inputs import as_ring
from torch_corrmetrics.reconstruction._core.options import AligningClassOptions, AligningOptions, AlignmentOptions
from torch_corrmetrics.reconstruction._core.points import compute_finite_max_abs
from torch_corrmetrics.reconstruction._core.recording import Recording, Scores
from torch_corrmetrics.reconstruction._core.ring import align_ring, center_ring

SHAPE_KEYS = {"distance_cv": False, "consecutive_preservation": True}  # those that need no target


def _argsort_by_angle(x: Tensor, y: Tensor) -> Tensor:
    """Return the rows by increasing `atan2(y, x)`, with ties in index order."""
    # Vectorised and scalar atan2 round differently, so equal points could get different angles. This key cannot.
    pseudo_cosine = (x / (x.abs() + y.abs())).nan_to_num_(1.0)
    return (1 - pseudo_cosine).copysign_(y).argsort(stable=True)


def _argsort_by_hash(points: Tensor) -> Tensor:
    """Return an order of the rows that depends only on their values, up to scaling by a power of two."""
    unit = floor_to_power_of_two(compute_finite_max_abs(points))
    return hash_rows(points.double() / unit).argsort(stable=True)


def _compute_consecutive_preservation(points: Tensor, x: Tensor, y: Tensor, k: int, context: ExecutionContext) -> float:
    """Return the share of points whose `k` nearest include one that is adjacent in the angular order of `x, y`."""
    row_count = len(points)
    check_fits(48 * row_count * k, points.device, f"Finding {k:,} neighbours of {row_count:,} samples", "Lower `k`.")
    # Both orders break ties by row index. With one shuffle for both, tied points would always count as preserved.
    rng = np.random.RandomState(0)  # NumPy guarantees this generator's stream
    angle_shuffle = torch.from_numpy(rng.permutation(row_count)).to(points.device)
    distance_shuffle = torch.from_numpy(rng.permutation(row_count)).to(points.device)
    angular_order = angle_shuffle[_argsort_by_angle(x[angle_shuffle], y[angle_shuffle])]
    angular_ranks = invert_permutation(angular_order)[distance_shuffle]
    space = Space(points[distance_shuffle])

    def find_preserved(rows: slice) -> list[Tensor]:
        neighbors = search_neighbors(space, rows, k, None, context)[0]
        rank_differences = (angular_ranks[neighbors] - angular_ranks[rows, None]).abs_()
        return [((rank_differences == 1) | (rank_differences == row_count - 1)).any(1)]

    return context.communicator.map_rows(row_count, find_preserved)[0].sum().item() / row_count


class CircularStructure(AligningMetric):
    """How round and thin an `[n, 2]` embedding is. The target is optional.

    The result is a dict:

    - `distance_cv`: the standard deviation of the radii over their mean; 0 for a perfect ring.
    - `consecutive_preservation`: the share of points that have one of their two neighbours in angular order among
      their `k` nearest. Ties in angle and in distance are broken pseudo-randomly and independently.
    - `circular_correlation`, given a target: `1 − error/π`, with the error of `ReconstructionError`.

    With `center="auto"` and no target, the centre is chosen as `embedding_angles` chooses it.

    Args:
        k: the number of nearest neighbours.
        manifold: always `"circular"`.
        kwargs: the options of `ReconstructionError`.

    Example:
        >>> angle = torch.linspace(0, 6, 50)
        >>> result = CircularStructure()(torch.stack([angle.cos(), angle.sin()], dim=1))
        >>> {key: round(value.item(), 4) for key, value in result.items()}
        {'distance_cv': 0.0, 'consecutive_preservation': 1.0}
    """

    higher_is_better = None
    result_keys = SHAPE_KEYS | {"circular_correlation": True}

    def __init__(
        self, k: int = 3, *, manifold: Literal["circular"] = "circular", **kwargs: Unpack[AligningClassOptions]
    ) -> None:
        check_choice("manifold", manifold, ("circular",))
        super().__init__(manifold, **kwargs)
        self.k = validate_integer("k", k)

    def update(self, embedding: Array, target: Array | None = None, index: Array | None = None) -> None:
        """Add `[n, 2]` points, and optionally their `[n]` true angles and their ids."""
        self._store_batch(embedding=embedding, target=target, index=index)

    def _convert_embedding(self, embedding: Any) -> Tensor:
        return as_ring(self._convert_tensor("embedding", embedding), allow_angles=False)

    def _convert_target(self, target: Any) -> Table:
        if target is None and self.key == "circular_correlation":
            raise ValueError(f"`target` must be given for key={self.key!r}, but is None.")
        return {} if target is None else super()._convert_target(target)

    def _get_present_keys(self, columns: Collection[str]) -> Collection[str]:
        return self.result_keys if "target" in columns else SHAPE_KEYS

    def score(self, recording: Recording) -> Scores:
        row_count = len(recording.embedding)
        if row_count < self.k + 2:
            raise TooFewSamplesError(f"k={self.k} needs at least {self.k + 2} samples, but there are {row_count}")
        alignment = AlignmentOptions(**self.alignment)
        order = _argsort_by_hash(recording.embedding)
        points = recording.embedding[order]
        target_scores: Scores = {}
        if recording.target.numel():
            (x, y), fit = align_ring(points, recording.target[order, 0], alignment)
            target_scores["circular_correlation"] = 1 - max(fit.fitted_error, 0) / math.pi
        else:
            x, y = center_ring(points, alignment.center)
        radii = torch.hypot(x, y)
        return {
            "distance_cv": radii.std(correction=0) / radii.mean(),
            "consecutive_preservation": _compute_consecutive_preservation(points, x, y, self.k, recording.context),
            **target_scores,
        }


def circular_structure(
    embedding: Array,
    target: Array | None = None,
    index: Array | None = None,
    *,
    k: int = 3,
    **options: Unpack[AligningOptions],
) -> Any:
    """How round and thin an embedding is. See `CircularStructure`.

    Args:
        embedding: `[n, 2]` points.
        target: `[n]` angles, or None.
        index: `[n]`, each row's time step.
        k: the number of nearest neighbours.
        options: those of the class.

    Returns:
        A dict of `distance_cv`, `consecutive_preservation` and, given a target, `circular_correlation`.
    """
    return compute_stateless(CircularStructure, {"k": k, **options}, embedding=embedding, target=target, index=index)
