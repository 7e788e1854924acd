"""The search as float64 KeOps reductions. Queries whose order rounding could change go to the torch backend."""

from functools import partial

import torch
from torch import Tensor

from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.neighbors import cascade, error_bounds, torch_backend
from torch_corrmetrics._engine.neighbors.cascade import StageResult
from torch_corrmetrics._engine.neighbors.error_bounds import ErrorBound
from torch_corrmetrics._engine.runtime.keops_runtime import compile_reduction
from torch_corrmetrics._engine.space import Space

CANDIDATE_COUNTS = (16, 64)  # KeOps keeps the candidates in registers, and compiles each count separately
TARGETS_PER_PASS = 16
_PAIRS_PER_BLOCK = 2**35


def search_neighbors(
    space: Space, queries: Tensor, k: int, targets: Tensor, context: ExecutionContext
) -> tuple[Tensor, Tensor]:
    """See `torch_corrmetrics._engine.neighbors.search_neighbors`."""
    if cascade.get_candidate_count(k) > CANDIDATE_COUNTS[-1]:
        return torch_backend.search_neighbors(space, queries, k, targets, context)

    def sort_rows(queries: Tensor, targets: Tensor) -> StageResult:
        return cascade.mark_all_resolved(*torch_backend.search_neighbors(space, queries, k, targets, context))

    search_block = partial(_search_block, space, k)
    run_reductions = partial(cascade.run_in_blocks, search_block, _PAIRS_PER_BLOCK // space.n, context)
    return cascade.run_cascade([run_reductions, sort_rows], queries, targets)


class _DistanceFormula:
    """The KeOps formula of a space's distance, in which a query is infinitely far from itself.

    If the points lie on a grid, each reference's index is added to its distance as a fraction of the grid step. The
    distances are then exact and distinct, and `error_bound` is None.
    """

    def __init__(self, space: Space) -> None:
        self.points = space.float64_points
        self.reference_count = space.n
        self.indices = torch.arange(len(self.points), dtype=torch.float64, device=space.device)[:, None]
        index_limit = 2 ** space.n.bit_length()
        self.error_bound: ErrorBound | None
        if space.grid is not None and space.grid.span * index_limit < 2**52:
            self.tie_breaks = self.indices * (space.grid.step**space.power / index_limit)
            self.error_bound = None
        else:
            self.tie_breaks = torch.zeros_like(self.indices)
            self.error_bound = error_bounds.bound_float64_difference_error(space)
        distance = "SqDist(x, y)" if space.power == 2 else "Sum(Abs(x - y))"
        self.text = f"IfElse(Abs(i - j) - IntInv(2), {distance} + tie, far)"
        query_variables = (f"x = Vi({space.width})", "i = Vi(1)", "far = Vi(1)")
        reference_variables = (f"y = Vj({space.width})", "j = Vj(1)", "tie = Vj(1)")
        self.variables = query_variables + reference_variables

    def get_operands(self, queries: Tensor) -> list[Tensor]:
        """Return the values of `variables`."""
        query_indices = self.indices[queries]
        query_operands = [self.points[queries], query_indices, torch.full_like(query_indices, torch.inf)]
        reference_operands = [values[: self.reference_count] for values in (self.points, self.indices, self.tie_breaks)]
        return query_operands + reference_operands


def _search_block(space: Space, k: int, queries: Tensor, targets: Tensor) -> StageResult:
    formula = space.get_or_compute(_DistanceFormula)
    neighbors, is_resolved = _find_neighbors(space, formula, k, queries)
    ranks = torch.empty_like(targets)
    for start in range(0, targets.shape[1], TARGETS_PER_PASS):
        subset = slice(start, start + TARGETS_PER_PASS)
        ranks[:, subset], is_subset_resolved = _rank_targets(space, formula, queries, targets[:, subset])
        is_resolved &= is_subset_resolved
    return neighbors.contiguous(), ranks, is_resolved


def _find_neighbors(space: Space, formula: _DistanceFormula, k: int, queries: Tensor) -> tuple[Tensor, Tensor]:
    """Return the neighbors and `is_resolved`."""
    is_resolved = torch.ones_like(queries, dtype=torch.bool)
    if not k:
        return queries.new_empty(len(queries), 0), is_resolved
    candidate_count = next(count for count in CANDIDATE_COUNTS if count >= cascade.get_candidate_count(k))
    find_smallest = compile_reduction(formula.text, formula.variables, space.device, candidate_count)
    # With fewer references than `candidate_count`, the remaining distances are inf.
    distances, indices = find_smallest(*formula.get_operands(queries))
    indices = indices.view(-1, candidate_count).long()
    if formula.error_bound is None:
        return indices[:, :k], is_resolved

    def compute_exact_distances(rows: Tensor, references: Tensor) -> Tensor:
        return space.compute_sort_keys(rows[:, None], references)

    distances = distances.view(-1, candidate_count)
    return cascade.refine_candidates(distances, indices, k, queries, compute_exact_distances, formula.error_bound)


def _rank_targets(space: Space, formula: _DistanceFormula, queries: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the ranks of at most `TARGETS_PER_PASS` targets, and `is_resolved`."""
    target_count = targets.shape[1]
    distances = space.compute_sort_keys(queries[:, None], targets) + formula.tie_breaks[targets, 0]
    errors = 0 if formula.error_bound is None else formula.error_bound.select_rows(queries).compute_error(distances)
    thresholds = torch.stack([distances - errors, distances + errors], 1)
    thresholds = torch.nn.functional.pad(thresholds, (0, TARGETS_PER_PASS - target_count))
    variables = (*formula.variables, f"threshold = Vi({2 * TARGETS_PER_PASS})")
    count_below = compile_reduction(f"ReLU(Sign(threshold - {formula.text}))", variables, space.device)
    counts = count_below(*formula.get_operands(queries), thresholds.flatten(1))
    min_counts, max_counts = counts.view(-1, 2, TARGETS_PER_PASS)[..., :target_count].unbind(1)
    return min_counts + 1, (max_counts - min_counts <= 1).all(1)  # the target itself is between its thresholds
