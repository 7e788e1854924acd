"""Sums over all pairs of samples in O(n) memory, for stress and for Pearson's and Spearman's correlation.

The first pass computes the `Moments` of the two distances and a histogram of each. The histograms give the mean rank
of every bin, and a second pass sums the products of those ranks.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from torch_corrmetrics._distributed.communicator import LOCAL_COMMUNICATOR
from torch_corrmetrics._engine.all_pairs import estimates, verification
from torch_corrmetrics._engine.all_pairs.bins import Bins
from torch_corrmetrics._engine.all_pairs.graphs import build_neighbor_graph
from torch_corrmetrics._engine.all_pairs.moments import Moments, Pivot, compute_correlation, tolerates_float32
from torch_corrmetrics._engine.all_pairs.ranks import compute_mean_ranks, compute_sort_keys
from torch_corrmetrics._engine.all_pairs.sources import AllPairs, ConnectedPairs, get_pair_shard
from torch_corrmetrics._engine.all_pairs.task import Block, DistanceTask, PairTask
from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.dispatch import dispatch
from torch_corrmetrics._engine.fallback import check_backend_available
from torch_corrmetrics._engine.memory import check_fits
from torch_corrmetrics._engine.space import Space
from torch_corrmetrics._engine.sparse.space import SparseSpace

__all__ = [
    "AllPairs",
    "ConnectedPairs",
    "PairStatistics",
    "build_neighbor_graph",
    "compute_correlation",
    "compute_distance_matrix",
    "get_pair_shard",
]

MAX_PAIRS_TO_SORT = {"cpu": 2**19, "cuda": 2**22}  # up to this count, a sort is faster than two passes with bins
SAMPLE_SIZE = 2**16  # pairs to which the bins are fitted; a second sample of this size measures their error


class _PassResult(NamedTuple):
    sums: list[float]  # over all processes
    counts: list[Tensor]  # over all processes, on the CPU
    sample_parts: list[Tensor]  # this process's part of a sample of the pairs, if the pass multiplies ranks


class _FirstPass(NamedTuple):
    moments: Moments
    bins: list[Bins]  # of each distance; empty unless Spearman's correlation uses bins
    counts: list[Tensor]


class PairStatistics:
    """Statistics of two distances over the same pairs. Every process must read the same attributes, in the same order.

    Args:
        pairs: the pairs and their distances.
        context: the backend, and the processes that share the pairs.
        needs_ranks: whether `spearman` will be read, so that the first pass fills its histograms too.
    """

    def __init__(self, pairs: AllPairs, context: ExecutionContext, needs_ranks: bool) -> None:
        self.pairs = pairs
        self.context = context
        self._is_sortable = pairs.max_pair_count <= MAX_PAIRS_TO_SORT.get(pairs.device.type, 0)
        self._uses_bins = needs_ranks and not self._is_sortable

    @property
    def moments(self) -> Moments:
        """The sums from which stress and Pearson's correlation are derived."""
        return self._first_pass.moments

    @cached_property
    def spearman(self) -> float:
        """The correlation of the ranks, where ties get their mean rank. NaN if either distance is constant."""
        if self._is_sortable:
            return self._compute_spearman_by_sorting()
        if self._uses_bins:
            return self._compute_spearman_by_bins()
        return PairStatistics(self.pairs, self.context, needs_ranks=True).spearman

    def _compute_spearman_by_sorting(self) -> float:
        check_backend_available(self.context.backend, self.pairs.device)
        first_ranks, second_ranks = (
            compute_mean_ranks(compute_sort_keys(distances, space.noise_bits))
            for distances, space in zip(self.pairs.compute_distances(self.context), self.pairs.spaces, strict=True)
        )
        products = torch.stack([first_ranks @ second_ranks, first_ranks @ first_ranks, second_ranks @ second_ranks])
        return compute_correlation(*products.tolist())

    def _compute_spearman_by_bins(self) -> float:
        moments, (first_bins, second_bins), (first_counts, second_counts) = self._first_pass
        # `|` refines both histograms before the next pass, which `or` would not.
        while first_bins.refine(first_counts) | second_bins.refine(second_counts):
            task = PairTask((DistanceTask.for_counts(first_bins), DistanceTask.for_counts(second_bins)))
            first_counts, second_counts = self._run_pass(task).counts

        first_ranks = first_bins.compute_ranks(first_counts)
        second_ranks = second_bins.compute_ranks(second_counts)
        first_squares = float((first_counts * first_ranks.double().square()).sum())
        second_squares = float((second_counts * second_ranks.double().square()).sum())
        if not first_squares or not second_squares:
            return math.nan

        sides = (DistanceTask.for_ranks(first_bins, first_ranks), DistanceTask.for_ranks(second_bins, second_ranks))
        result = self._run_pass(PairTask(sides))
        first_sample, second_sample = self.pairs.gather_parts(result.sample_parts, self.context).cpu()
        first_sample_ranks = first_ranks[first_bins.find_leaves(first_sample)]
        second_sample_ranks = second_ranks[second_bins.find_leaves(second_sample)]
        correction = first_bins.estimate_within_bin_covariance(first_sample, second_sample_ranks)
        correction += second_bins.estimate_within_bin_covariance(second_sample, first_sample_ranks)
        return compute_correlation(result.sums[0] + correction * moments.pair_count, first_squares, second_squares)

    @cached_property
    def _first_pass(self) -> _FirstPass:
        self._check_memory()
        first_space, second_space = self.pairs.spaces
        samples = self.pairs.sample_distances(SAMPLE_SIZE if self._uses_bins else 0, self.context)
        first_sample, second_sample = (sample.cpu() for sample in samples)
        pivot = Pivot.from_sample(first_sample, second_sample)
        if self._uses_bins:
            bins = [Bins(first_sample, first_space), Bins(second_sample, second_space)]
            task = PairTask((DistanceTask.for_counts(bins[0]), DistanceTask.for_counts(bins[1])), pivot)
        else:
            bins = []
            sides = (DistanceTask.for_moments(first_sample), DistanceTask.for_moments(second_sample))
            allows_float32 = not self._is_sortable and tolerates_float32(first_sample, second_sample, pivot)
            task = PairTask(sides, pivot, allows_float32)
        result = self._run_pass(task)
        return _FirstPass(Moments(pivot, first_space.unit, second_space.unit, *result.sums), bins, result.counts)

    def _check_memory(self) -> None:
        """Raise unless two float64 copies of the coordinates fit."""
        value_count = 0
        for space in self.pairs.spaces:
            if isinstance(space, SparseSpace):
                value_count += space.values.numel()
            elif space.has_coordinates:
                value_count += space.points.numel()
        description = f"Comparing the pairs of {self.pairs.n:,} samples"
        check_fits(16 * value_count, self.pairs.device, description, "Set `max_samples`.")

    def _run_pass(self, task: PairTask) -> _PassResult:
        """Run `task` in this process's shard of the pairs, and sum the results over the processes."""
        pairs = self.pairs
        context = self.context

        def run_backend(module: ModuleType) -> tuple[Tensor, list[Tensor], list[Tensor]]:
            sample_parts: list[Tensor] = []
            blocks = self._iterate_and_sample(sample_parts) if task.is_ranking else pairs.iterate_blocks(context)
            sums, counts = module.reduce_pairs(blocks, task, pairs.device, context)
            return sums, counts, sample_parts

        def verify_result(module: ModuleType, _: object) -> None:
            local_context = replace(context, communicator=LOCAL_COMMUNICATOR, progress=False)
            verification.verify_reduction(module, next(pairs.iterate_blocks(local_context)), task, local_context)

        baseline_seconds, kernel_estimates = estimates.estimate_pass(pairs, task, context.communicator.world_size)
        sums, counts, sample_parts = dispatch(
            __name__,
            run_backend,
            backend=context.backend,
            device=pairs.device,
            estimates=kernel_estimates,
            baseline_seconds=baseline_seconds,
            verify_result=verify_result,
        )
        total_sums = context.communicator.sum(sums).tolist()
        total_counts = [context.communicator.sum(bin_counts).cpu() for bin_counts in counts]
        return _PassResult(total_sums, total_counts, sample_parts)

    def _iterate_and_sample(self, sample_parts: list[Tensor]) -> Iterator[Block]:
        """Yield the blocks, and append a sample of each. A separate sample would recompute every shortest path."""
        for block in self.pairs.iterate_blocks(self.context):
            sample_parts.append(self.pairs.sample_block(block, SAMPLE_SIZE, self.context))
            yield block


def compute_distance_matrix(space: Space, context: ExecutionContext) -> Tensor:
    """Return the `[n, n]` float64 distances, as `Space` defines them."""
    check_fits(8 * space.n**2, space.device, f"The distances between {space.n:,} rows")
    if isinstance(space, SparseSpace):
        return space.convert_to_distances_(space.compute_reduced_distance_matrix())
    baseline_seconds, kernel_estimates = estimates.estimate_matrix(space)
    reduced_distances = dispatch(
        __name__,
        lambda module: module.compute_reduced_distance_matrix(space, context),
        backend=context.backend,
        device=space.device,
        estimates=kernel_estimates,
        baseline_seconds=baseline_seconds,
        verify_result=lambda _, matrix: verification.verify_matrix(space, matrix),
    )
    return space.convert_to_distances_(reduced_distances)
