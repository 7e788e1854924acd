"""Estimates from a subset of queries, and several candidates at once, beside our own direct computation."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import torch_corrmetrics as tcm
from benchmarks.common import compute_t_and_c
from benchmarks.data import Sampler, make_curved_manifold
from benchmarks.harness import Case
from torch_corrmetrics import functional as F

T_AND_C = ["trustworthiness", "continuity"]


def generate_targets(device: torch.device) -> Iterator[Case]:
    by_queries = partial(compute_t_and_c, *make_curved_manifold(1_000_000, 50, device), n_queries=2000)
    same_pair_count = partial(compute_t_and_c, *make_curved_manifold(45_000, 50, device))
    name = "T&C, 1M×50 by 2,000 queries"
    yield Case(name, by_queries, same_pair_count, "ours, all of 45k×50", None, min_ratio=1 / 3, aim="0.67×")
    yield make_candidates_case(*make_curved_manifold(10_000, 768, device), candidate_count=16, min_ratio=3, aim="6×")


def generate_sweep(device: torch.device, sampler: Sampler) -> Iterator[Case]:
    x_high, x_low = make_curved_manifold(sampler.draw_size(1000), 50, device, sampler.draw_seed())
    yield make_candidates_case(x_high, x_low, candidate_count=4)

    x_high, x_low = make_curved_manifold(sampler.draw_size(50_000), 50, device, sampler.draw_seed())
    yield make_candidates_case(x_high, x_low, candidate_count=4, n_queries=1000)
    name = f"T&C and their standard errors, {len(x_high):,}×50 by 1,000 queries"
    ours = partial(compute_with_standard_error, x_high, x_low, n_queries=1000)
    yield Case(name, ours, partial(compute_t_and_c, x_high, x_low), "ours, all samples", None, min_ratio=3)

    x_high, x_low = make_curved_manifold(sampler.draw_size(20_000), 50, device, sampler.draw_seed())
    name = f"T&C, {len(x_high):,}×50, an embedding that is mostly zero"
    ours = partial(compute_t_and_c, x_high, (x_low - 5).relu())
    yield Case(name, ours, partial(compute_t_and_c, x_high, x_low), "ours, no ties", None, min_ratio=1 / 5)


def make_candidates_case(
    x_high: Tensor, x_low: Tensor, candidate_count: int, n_queries: int | None = None, **targets: Any
) -> Case:
    """Compare `compare_embeddings` of increasingly noisy copies of `x_low` with a loop over them."""
    generator = torch.Generator().manual_seed(1)
    noises = torch.randn(candidate_count, *x_low.shape, generator=generator).to(x_low.device)
    candidates = {index: x_low + 0.05 * index * noise for index, noise in enumerate(noises)}

    def compare_at_once() -> dict[int, Any]:
        return F.compare_embeddings(x_high, candidates, T_AND_C, n_queries=n_queries)

    def compare_in_loop() -> list[Any]:
        return [compute_t_and_c(x_high, candidate, n_queries=n_queries) for candidate in candidates.values()]

    name = f"T&C of {candidate_count} candidates, {len(x_high):,}×{x_high.shape[1]}, {n_queries=}"
    return Case(name, compare_at_once, compare_in_loop, "ours, in a loop", 1e-12, **targets)


def compute_with_standard_error(x_high: Tensor, x_low: Tensor, n_queries: int) -> tuple[Any, Any]:
    evaluator = tcm.EmbeddingEvaluator(T_AND_C, n_queries=n_queries).to(x_low.device)
    evaluator.update(x_high, x_low)
    return evaluator.compute(), evaluator.standard_error()
