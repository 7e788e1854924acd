"""The samples that an embedding metric scores, and the derived quantities that metrics share."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from torch_corrmetrics._engine.memory import check_fits
from torch_corrmetrics._engine.row_sums import Term, compute_row_sums
from torch_corrmetrics._engine.sorting import invert_permutation
from torch_corrmetrics._engine.space import Space
from torch_corrmetrics._engine.sparse import csr
from torch_corrmetrics._memoize import Memoized
from torch_corrmetrics._metric import table
from torch_corrmetrics._metric.inputs import as_indices, check_choice
from torch_corrmetrics._metric.results import TooFewSamplesError, UndefinedScoreError
from torch_corrmetrics.embedding._core.co_ranking_counts import search_with_co_ranking
from torch_corrmetrics.embedding._core.dataset import Dataset
from torch_corrmetrics.embedding._core.labels import LABEL_INPUTS, number_classes
from torch_corrmetrics.embedding._core.search import (
    Neighborhoods,
    NeighborRequest,
    QueriedEmbedding,
    search_neighborhoods,
)
from torch_corrmetrics.embedding._core.ties import ShuffledSpace


class Samples(Memoized):
    """The samples of all processes, in `index` order, else in order of arrival. Quantities are computed on first use.

    Every process holds the same samples and must request the same quantities, because the processes share the work.

    Attributes:
        n: the number of samples.
        device: their device.
        index: `[n]`, the ids if they were passed, else None.
        labels: `[n]`, or None. Labels that are not numbers are replaced by numbers.
        batch_labels: `[n]`, or None.
        is_reference: `[n]` booleans, or None. If present, only these samples are neighbours, and only the others are
            queries.
    """

    def __init__(self, dataset: Dataset, x_low: Tensor) -> None:
        self.n = dataset.n
        self.device = dataset.device
        self.context = dataset.context
        self.settings = dataset.settings
        self.index = dataset.columns.get("index")
        self.labels = dataset.columns.get("labels")
        self.batch_labels = dataset.columns.get("batch_labels")
        self.is_reference = dataset.is_reference
        self._dataset = dataset
        self._x_low = x_low
        self._planned_request = NeighborRequest()  # what the next search will cover
        self._searched_request = NeighborRequest()  # what the two results below cover
        self._neighborhoods: Neighborhoods
        self._co_ranking_counts: Tensor

    def __len__(self) -> int:
        return self.n

    @cached_property
    def x_high(self) -> Tensor:
        """The data, `[n, features]` in float64."""
        return csr.get_dense_rows(self._get_column("x_high"), slice(None)).to(torch.float64, copy=True)

    @cached_property
    def x_low(self) -> Tensor:
        """The embedding, `[n, d]` in float64."""
        return self._x_low.to(torch.float64, copy=True)

    @cached_property
    def classes(self) -> Tensor:
        """`[n]`: the `labels`, numbered from 0."""
        return number_classes("labels", self._get_column("labels"))

    @cached_property
    def n_classes(self) -> int:
        """The number of distinct `labels`."""
        return int(self.classes.max()) + 1

    @cached_property
    def batches(self) -> Tensor:
        """`[n]`: the `batch_labels`, numbered from 0."""
        return number_classes("batch_labels", self._get_column("batch_labels"))

    @cached_property
    def n_batches(self) -> int:
        """The number of distinct `batch_labels`."""
        return int(self.batches.max()) + 1

    @cached_property
    def queries(self) -> Tensor:
        """`[m]`: the ascending indices of the samples to score. All n, except under `n_queries` or `is_reference`."""
        return self._dataset.queries.clone()

    def neighbors_high(self, k: int) -> Tensor:
        """`[m, k]`: the indices of each query's nearest samples in the data, nearest first."""
        self._ensure_searched(NeighborRequest(neighbors_high=k))
        return self._canonical_order.take(self._order_by_query(self._neighborhoods.neighbors_high[:, :k]))

    def neighbors_low(self, k: int) -> Tensor:
        """`[m, k]`: the indices of each query's nearest samples in the embedding, nearest first."""
        self._ensure_searched(NeighborRequest(neighbors_low=k))
        return self._canonical_order.take(self._order_by_query(self._neighborhoods.neighbors_low[:, :k]))

    def ranks_in_high(self, k: int) -> Tensor:
        """`[m, k]`: the rank in the data of each of `neighbors_low(k)`. The nearest sample has rank 1."""
        self._ensure_searched(NeighborRequest(ranks_in_high=k))
        return self._order_by_query(self._neighborhoods.ranks_in_high[:, :k])

    def ranks_in_low(self, k: int) -> Tensor:
        """`[m, k]`: the rank in the embedding of each of `neighbors_high(k)`. The nearest sample has rank 1."""
        self._ensure_searched(NeighborRequest(ranks_in_low=k))
        return self._order_by_query(self._neighborhoods.ranks_in_low[:, :k])

    def distances_high(self, k: int) -> Tensor:
        """`[m, k]`: the float64 distance in the data to each of `neighbors_high(k)`."""
        self._ensure_searched(NeighborRequest(neighbors_high=k))
        return self._compute_distances(self._shuffled_high, self._neighborhoods.neighbors_high[:, :k])

    def distances_low(self, k: int) -> Tensor:
        """`[m, k]`: the float64 distance in the embedding to each of `neighbors_low(k)`."""
        self._ensure_searched(NeighborRequest(neighbors_low=k))
        return self._compute_distances(self._shuffled_low, self._neighborhoods.neighbors_low[:, :k])

    def reduce_neighbors_low(self, k: int | Tensor, reduce: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """`[m, ...]`: a function of each query's neighbours in the embedding, in memory that does not grow with `k`.

        Args:
            k: the number of neighbours; or `[m]` numbers, one for each query.
            reduce: takes the neighbours of a block of queries, nearest first and at least `k` each, and the indices of
                those queries. Returns one row per query.
        """
        counts = as_indices("k", k).to(self.device)
        if counts.shape not in ((), self.queries.shape) or counts.min() < 1:
            raise ValueError(f"`k` must be a positive integer, or one for each of the {len(self.queries)} queries.")
        counts = counts.expand(len(self.queries))
        self._check_request(NeighborRequest(neighbors_low=int(counts.max())))
        canonical_queries = self._canonical_indices[self.queries]

        def reduce_shard(shard: slice) -> list[Tensor]:
            if shard.start == shard.stop:  # only `reduce` knows the shape and dtype of its result
                return [reduce_shard(slice(0, 1))[0][:0]]
            output = None
            for positions, neighbors in self._shuffled_low.search_in_blocks(canonical_queries[shard], counts[shard]):
                values = reduce(self._canonical_order.take(neighbors), self.queries[shard][positions])
                if values.shape[:1] != positions.shape:
                    raise ValueError(
                        f"`reduce` must return a row for each of {len(positions)} queries, but returned the shape "
                        f"{list(values.shape)}."
                    )
                if output is None:
                    output = values.new_empty(shard.stop - shard.start, *values.shape[1:])
                output[positions] = values
            assert output is not None
            return [output]

        return self.context.communicator.map_rows(len(self.queries), reduce_shard)[0]

    def row_sums(
        self,
        name: Literal["x_high", "x_low"],
        term: Term | None = None,
        *,
        groups: Tensor | None = None,
        reduce: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> Tensor:
        """`[m]`: for each query, the sum of a function of its distances to all the other samples.

        Args:
            name: the input whose distances are summed.
            term: takes a block of float64 distances, which it may overwrite, and returns a value for each. Default:
                the distances themselves.
            groups: `[n]` integers from 0, such as `classes`. The sums are then `[m, groups]`, one over each group.
            reduce: takes the sums of a block of queries, which it may overwrite, and the indices of those queries.
                Its result replaces the sums, so that memory does not grow with the number of groups.
        """
        check_choice("name", name, ("x_high", "x_low"))
        group_ids = self.queries.new_zeros(self.n) if groups is None else as_indices("groups", groups).to(self.device)
        if group_ids.shape != (self.n,) or group_ids.min() < 0:
            raise ValueError(f"`groups` must hold a non-negative integer for each of the {self.n} samples.")
        group_count = int(group_ids.max()) + 1
        stored_row_count = len(self.queries) if reduce is None else 1
        advice = "Number the groups from 0, and pass `reduce`."
        check_fits(24 * stored_row_count * group_count, self.device, f"Sums over {group_count:,} groups", advice)
        # Sorted, so that the sums are bitwise independent of the order of the samples.
        query_rows, by_row = self._get_space_rows(self.queries).sort()

        def reduce_block(sums: Tensor, block: slice) -> Tensor:
            sums = sums[:, 0] if groups is None else sums
            return sums if reduce is None else reduce(sums, self.queries[by_row[block]])

        space = self._high_space if name == "x_high" else self._low_space
        row_groups = group_ids if self._space_order is None else group_ids[self._space_order]
        sums = compute_row_sums(space, query_rows, term, row_groups, self.context, reduce_block)
        return sums[invert_permutation(by_row)]

    def expect(self, **k: int) -> None:
        """Announce the neighbours and ranks to be requested, as in `expect(ranks_in_high=10)`, for one shared search.

        For `distances_high` and `distances_low`, announce `neighbors_high` and `neighbors_low`.
        A `k` that is too large for the samples is ignored here, and rejected when it is requested.
        """
        request = NeighborRequest(**k)
        if max(request) <= self._max_k:
            self._planned_request = self._planned_request.merge(request)

    def require(self, count: int, purpose: str) -> None:
        """Make the score undefined unless there are at least `count` samples."""
        if self.n < count:
            raise TooFewSamplesError(f"too few samples: {purpose} needs at least {count}, but there are {self.n}")

    # The neighbour search maps a sample index to a canonical index (`Dataset`), and that to a row of `ShuffledSpace`.

    def _ensure_searched(self, request: NeighborRequest) -> None:
        """Set `_neighborhoods` for `request` and everything announced by `expect`, unless they already cover it."""
        self._check_request(request)
        if self._searched_request.merge(request) != self._searched_request:
            self._planned_request = self._planned_request.merge(request)
            _run_planned_search([self])

    @property
    def _max_k(self) -> int:
        """One less than the number of possible neighbours, all of which would give every embedding the same score."""
        return self.n - 2 if self.is_reference is None else self._dataset.reference_count - 1

    def _require_neighbors(self, k: int) -> None:
        if self.is_reference is None:
            self.require(k + 2, f"k={k}")
        elif k > self._max_k:
            raise TooFewSamplesError(
                f"too few samples: k={k} needs at least {k + 1} references, but `is_reference` flags {self._max_k + 1}"
            )

    def _check_request(self, request: NeighborRequest) -> None:
        self._require_neighbors(max(request))
        if request.involves_high:
            self._get_column("x_high")  # raises if the metric does not take it
            if self._dataset.shuffled_high.space.is_constant:
                raise UndefinedScoreError("`x_high` is constant, so its samples have no nearest neighbours")
        if request.involves_low and self._shuffled_low.space.is_constant:
            raise UndefinedScoreError("`x_low` is constant, so its samples have no nearest neighbours")

    @cached_property
    def _shuffled_low(self) -> ShuffledSpace:
        return self._dataset.create_shuffled_space(
            "x_low", self._x_low, self._canonical_order, uses_second_permutation=True
        )

    @cached_property
    def _shuffled_high(self) -> ShuffledSpace:
        """`x_high`. If `x_low` is a multiple of it, both break ties in the same order, so that the scores are 1."""
        if not self._shuffled_low.is_multiple_of(self._dataset.shuffled_high):
            return self._dataset.shuffled_high
        high = self._dataset.create_shuffled_high(uses_second_permutation=True)
        high.tie_group_count = self._shuffled_low.tie_group_count
        return high

    @cached_property
    def _canonical_order(self) -> Tensor:
        """The sample index at each canonical index."""
        return self._dataset.compute_canonical_order(self._x_low)

    @cached_property
    def _canonical_indices(self) -> Tensor:
        """The canonical index of each sample."""
        return invert_permutation(self._canonical_order)

    @cached_property
    def _canonical_queries(self) -> tuple[Tensor, Tensor]:
        """The canonical indices of the queries in ascending order, and the position of each query among those."""
        if len(self._dataset.queries) == self.n:
            return self._dataset.queries, self._canonical_indices
        indices, order = self._canonical_indices[self._dataset.queries].sort()
        return indices, invert_permutation(order)

    def _order_by_query(self, search_result: Tensor) -> Tensor:
        """Reorder the rows of a search result to match `queries`."""
        _, positions = self._canonical_queries
        return search_result.index_select(0, positions)

    def _compute_distances(self, space: ShuffledSpace, neighbors: Tensor) -> Tensor:
        queries, _ = self._canonical_queries
        (distances,) = self.context.communicator.map_rows(
            len(queries), lambda shard: [space.compute_distances(queries[shard], neighbors[shard])]
        )
        return self._order_by_query(distances)

    # The inputs, for the metrics that call the engine directly

    def _get_column(self, name: str) -> Tensor:
        """Return an input as it is stored: in its own dtype, and possibly sparse. Never modify it."""
        if name == "x_low":
            return self._x_low
        if name not in self._dataset.columns:
            raise TypeError(f'A metric that uses `{name}` must list "{name}" in its `required_inputs`.')
        return self._dataset.columns[name]

    @cached_property
    def _space_order(self) -> Tensor | None:
        """The sample in each row of `_high_space` and `_low_space`. None if the samples are sorted by id already.

        A sum over rows in this order is bitwise independent of the order of arrival.
        """
        return self._canonical_order if self._dataset.ids is None else None

    @cached_property
    def _high_space(self) -> Space:
        self._get_column("x_high")  # raises if the metric does not take it
        return self._dataset.unordered_high if self._space_order is None else self._dataset.shuffled_high.space

    @cached_property
    def _low_space(self) -> Space:
        return self._dataset.create_space("x_low", self._x_low, self._space_order)

    def _get_space_rows(self, indices: Tensor) -> Tensor:
        """Return the rows of `_high_space` and `_low_space` that hold the samples `indices`."""
        return indices if self._space_order is None else self._canonical_indices[indices]

    def _create_unordered_space(self, name: str, metric: str | None = None) -> Space:
        """Return an input with its rows in sample order, for a score that takes less time than `_space_order`."""
        return self._dataset.create_space(name, self._get_column(name), order=None, metric=metric)

    def _select_samples(self, indices: Tensor) -> "Samples":
        """Return a subset of the samples, with a neighbour search of its own."""
        columns = table.take(self._dataset.columns | {"x_low": self._x_low}, indices)
        dataset = Dataset(replace(self._dataset.rows, columns=columns), self.settings, LABEL_INPUTS)
        return Samples(dataset, columns["x_low"])


def search_embeddings_together(embeddings: Sequence[Samples]) -> None:
    """Run the planned search, which is the same for several embeddings of one dataset, with one pass over `x_high`."""
    groups: dict[ShuffledSpace, list[Samples]] = {}
    for samples in embeddings:
        with suppress(UndefinedScoreError):  # raised again when that embedding is scored
            if samples._planned_request.involves_high:
                samples._check_request(samples._planned_request)
                groups.setdefault(samples._shuffled_high, []).append(samples)
    for group in groups.values():
        _run_planned_search(group)


def _run_planned_search(group: Sequence[Samples]) -> None:
    """Search for embeddings that share their `x_high` and their planned request, and store the results in them."""
    request = group[0]._planned_request
    context = group[0].context
    embeddings = [QueriedEmbedding(samples._shuffled_low, samples._canonical_queries[0]) for samples in group]
    if request.co_ranking:
        results, histograms = search_with_co_ranking(group[0]._shuffled_high, embeddings, request, context)
        for samples, histogram in zip(group, histograms, strict=True):
            samples._co_ranking_counts = histogram
    else:
        high = group[0]._shuffled_high if request.involves_high else None
        results = search_neighborhoods(high, embeddings, request, context)
    for samples, result in zip(group, results, strict=True):
        samples._neighborhoods = result
        samples._searched_request = request
