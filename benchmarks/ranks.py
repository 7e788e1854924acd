"""How the time of `compute` falls with the number of ranks."""

import os
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torchmetrics import Metric

import torch_corrmetrics as tcm
from benchmarks.data import make_curved_manifold
from benchmarks.harness import Case
from benchmarks.timing import SelfTimed
from tests.common.ranks import run_ranks

JOBS = ((tcm.EmbeddingEvaluator, 40_000, 50), (tcm.Stress, 40_000, 50), (tcm.ShepardCorrelation, 20_000, 50))


def generate_targets(device: torch.device) -> Iterator[Case]:
    if device.type != "cpu":
        return
    # More ranks than cores would measure their contention.
    world_sizes = [world_size for world_size in (2, 3, 4, 8) if world_size <= os.cpu_count()]
    for metric_class, row_count, width in JOBS:
        time_job = partial(time_busiest_rank, metric_class, row_count, width)
        single_rank = partial(time_job, world_size=1)
        for world_size in world_sizes:
            name = f"{metric_class.__name__}, {row_count}×{width}, thread time of each of {world_size} ranks"
            yield Case(name, partial(time_job, world_size), single_rank, "1 rank", min_ratio=world_size / 1.2)


def time_busiest_rank(metric_class: type[Metric], row_count: int, width: int, world_size: int) -> SelfTimed:
    """Return the largest CPU time of `compute` on a rank with one thread. Waiting and gloo's threads do not count."""
    results = run_ranks(partial(_compute_on_rank, metric_class(backend="cpu"), row_count, width), world_size)
    return SelfTimed(results[0][0], max(seconds for _, seconds in results))


def _compute_on_rank(metric: Metric, row_count: int, width: int, rank: int, world_size: int) -> tuple[Any, float]:
    x_high, x_low = make_curved_manifold(row_count, width)
    index = torch.arange(rank, row_count, world_size)
    metric.update(x_high[index], x_low[index], index=index)
    times = []
    for _ in range(2):  # the first call loads the kernels
        start_time = time.thread_time()
        value = metric.compute()
        times.append(time.thread_time() - start_time)
    return value, min(times)
