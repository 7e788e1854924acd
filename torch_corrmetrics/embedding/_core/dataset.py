"""The part of the samples that all embeddings of one dataset share: their order, the queries, and `x_high`."""

import math
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from torch_corrmetrics._engine.context import ExecutionContext, split_range
from torch_corrmetrics._engine.hashing import (
    argsort_hashes,
    hash_integers,
    hash_rows,
    hash_rows_uniquely,
    sample_row_indices,
)
from torch_corrmetrics._engine.memory import get_scratch_bytes, select_rows
from torch_corrmetrics._engine.space import Space, compute_max_abs
from torch_corrmetrics._engine.sparse.space import create_space
from torch_corrmetrics._metric import table
from torch_corrmetrics._metric.base import GatheredState
from torch_corrmetrics._metric.results import TooFewSamplesError, UndefinedScoreError
from torch_corrmetrics.embedding._core.labels import LABEL_INPUTS
from torch_corrmetrics.embedding._core.subsets import get_ids, select_subset
from torch_corrmetrics.embedding._core.ties import ShuffledSpace


class Settings(NamedTuple):
    """The options that determine a metric's `Samples`. Metrics with equal settings share one neighbour search."""

    uses_x_high: bool
    uses_references: bool  # whether `is_reference` was passed, and the metric takes it
    metric: str
    metric_low: str
    max_samples: int | None
    backend: str
    n_queries: int | None
    seed: int


class Dataset:
    """The samples to score, without an embedding.

    The *canonical order* sorts the samples by a hash of their ids, or without ids by a hash of their coordinates. It is
    therefore pseudo-random, and independent of batching, shuffling and sharding. The neighbour search identifies a
    sample by its *canonical index*, its position in that order. Samples with equal rows of `x_high` may swap positions
    between two embeddings, which leaves `x_high` in canonical order unchanged.

    Args:
        rows: the stored rows of all processes. Under `settings.max_samples`, only the subset is kept.
        settings: the options of the metrics that will score the samples.
        label_names: the `LABEL_INPUTS` that those metrics read. The others are dropped.
    """

    def __init__(self, rows: GatheredState, settings: Settings, label_names: Collection[str]) -> None:
        if not len(rows):
            raise TooFewSamplesError("no data")
        columns = {
            name: column for name, column in rows.columns.items() if name in label_names or name not in LABEL_INPUTS
        }
        if settings.max_samples is not None and len(rows) > settings.max_samples:
            columns = select_subset(columns, settings.max_samples, settings.uses_x_high)
        self.rows = replace(rows, columns=columns)
        self.columns = columns
        self.settings = settings
        self.context = replace(rows.context, backend=settings.backend)
        self.n = table.count_rows(columns)
        self.device = next(iter(columns.values())).device
        self.ids = get_ids(columns)
        self.is_reference = columns.get("is_reference")
        self.reference_count = self.n if self.is_reference is None else int(self.is_reference.sum())

    @cached_property
    def queries(self) -> Tensor:
        """The indices of the samples whose neighbours are searched, in ascending order."""
        query_count = self.settings.n_queries
        candidates = torch.arange(self.n, device=self.device) if query_count is None else self._hash_order[0]
        if self.is_reference is not None:
            candidates = candidates[~self.is_reference[candidates]]
            if not len(candidates):
                raise TooFewSamplesError("`is_reference` is True for every sample, so there is no query")
        if query_count is None:
            return candidates
        selection = sample_row_indices(len(candidates), query_count, self.settings.seed, self.device)
        return candidates[selection].sort().values

    def compute_canonical_order(self, x_low: Tensor) -> Tensor:
        """Return the sample indices in canonical order. With `is_reference`, the references come first."""
        order, ambiguous = self._hash_order
        if len(ambiguous):
            order = self._order_ambiguous_samples(order, ambiguous, x_low)
        if self.is_reference is None:
            return order
        return torch.cat([order[self.is_reference[order]], order[~self.is_reference[order]]])

    @cached_property
    def shuffled_high(self) -> ShuffledSpace:
        """`x_high`, for the neighbour search. Its ties are broken by the canonical order."""
        return self.create_shuffled_high(uses_second_permutation=False)

    @cached_property
    def unordered_high(self) -> Space:
        """`x_high`, with its rows in sample order."""
        return self.create_space("x_high", self.columns["x_high"], order=None)

    def create_shuffled_high(self, uses_second_permutation: bool) -> ShuffledSpace:
        """Return `x_high` for the search. With `uses_second_permutation`, its ties are broken as in `x_low`."""
        return self.create_shuffled_space(
            "x_high", self.columns["x_high"], self._hash_order[0], uses_second_permutation
        )

    def create_shuffled_space(
        self, name: str, points: Tensor, canonical_order: Tensor, uses_second_permutation: bool
    ) -> ShuffledSpace:
        """Return the input `name` for the neighbour search."""
        # Not a bound method: the reference cycle would keep the samples in memory until a garbage collection.
        create_ordered_space = partial(
            _create_space,
            name,
            points,
            self._get_metric(name),
            self.columns.get("position"),
            self.reference_count,
            self.context,
        )
        return ShuffledSpace(
            create_ordered_space, canonical_order, self.reference_count, uses_second_permutation, self.context
        )

    def create_space(self, name: str, points: Tensor, order: Tensor | None, metric: str | None = None) -> Space:
        """Return the input `name` with its rows in `order`, under `metric` or by default the distance of that input."""
        metric = metric or self._get_metric(name)
        return _create_space(name, points, metric, self.columns.get("position"), self.n, self.context, order)

    def _get_metric(self, name: str) -> str:
        return self.settings.metric if name == "x_high" else self.settings.metric_low

    @cached_property
    def _hashes(self) -> Tensor:
        return hash_rows_uniquely(self.columns["x_high"]) if self.ids is None else hash_integers(self.ids)

    @cached_property
    def _hash_order(self) -> tuple[Tensor, Tensor]:
        """The sample indices sorted by `_hashes`, and the indices of the samples that those cannot tell apart."""
        if self.ids is None and not self.settings.uses_x_high:
            all_indices = torch.arange(self.n, device=self.device)
            return all_indices, all_indices
        return argsort_hashes(self._hashes)

    def _order_ambiguous_samples(self, order: Tensor, ambiguous: Tensor, x_low: Tensor) -> Tensor:
        """Rearrange the `ambiguous` samples within `order` by their rows of `x_low`, and then by their labels."""
        for name in reversed(LABEL_INPUTS):
            if name in self.columns:
                ambiguous = ambiguous[self.columns[name][ambiguous].argsort(stable=True)]
        embedding_hashes = hash_embedding_rows(x_low, ambiguous)
        if not self.settings.uses_x_high:  # every sample is ambiguous
            return ambiguous[argsort_hashes(embedding_hashes)[0]]
        ambiguous = ambiguous[argsort_hashes(hash_integers(self._hashes[ambiguous]) ^ embedding_hashes)[0]]
        ambiguous = ambiguous[argsort_hashes(self._hashes[ambiguous])[0]]
        return order.masked_scatter(torch.isin(order, ambiguous), ambiguous)


def hash_embedding_rows(points: Tensor, indices: Tensor) -> Tensor:
    """Return hashes of `points[indices]` that do not change if all the points are multiplied by a power of 2."""
    unit = 2.0 ** (math.frexp(compute_max_abs(points))[1] - 1)
    blocks = split_range(slice(0, len(indices)), get_scratch_bytes(points.device) // (64 * points.shape[1]))
    hashes = [hash_rows(points.index_select(0, indices[block]).double().div_(unit)) for block in blocks]
    return table.concatenate(hashes)


def _create_space(
    name: str,
    points: Tensor,
    metric: str,
    positions: Tensor | None,
    reference_count: int,
    context: ExecutionContext,
    order: Tensor | None,
) -> Space:
    """Return the space of `points[order]`, in which only the first `reference_count` rows can be neighbours."""
    if metric == "precomputed":
        assert positions is not None
        columns = positions if order is None else positions[order[:reference_count]]
        space = Space(points, metric, reference_count, columns=columns, rows=order)
    elif order is not None and reference_count < len(order):  # only `x_low` has references, and it is dense
        space = Space(select_rows(points, order), metric, reference_count)
    else:
        space = create_space(points, metric, context, order)
    if not space.is_finite:  # possible only with validate_args=False
        raise UndefinedScoreError(f"`{name}` holds NaN or inf")
    return space
