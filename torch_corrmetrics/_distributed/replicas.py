"""Finds the ranks that hold the same shard of the dataset, as under tensor parallelism."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_corrmetrics._distributed.row_comparison import (
    Shard,
    compute_differences,
    match_rows,
    sample_positions,
)
from torch_corrmetrics._engine.hashing import hash_rows

# Consecutive samples of a smooth recording also match within the tolerance, and a sampler assigns them to consecutive
# ranks. So replicas must be this many times closer to each other than to any other rank, or to their own next row.
_ADJACENT_ROW_MARGIN = 4
_SAMPLED_ROW_COUNT = 32


def drop_replicas(columns: Sequence[Tensor], shards: Sequence[Shard]) -> list[Shard]:
    """Return the first shard of each group whose rows match in order, in all `columns`."""
    rows_by_rank = {shard.rank: shard.get_update_rows() for shard in shards}
    sizes_by_rank = {shard.rank: (shard.seen_count, len(rows_by_rank[shard.rank])) for shard in shards}
    replica_ranks: set[int] = set()
    for shard in shards:
        other_ranks = [
            rank for rank, sizes in sizes_by_rank.items() if rank != shard.rank and sizes == sizes_by_rank[shard.rank]
        ]
        if shard.rank in replica_ranks or not other_ranks or max(other_ranks) < shard.rank:
            continue
        other_rows = torch.stack([rows_by_rank[rank] for rank in other_ranks])
        positions = _find_replicas(columns, rows_by_rank[shard.rank], other_rows)
        replica_ranks.update(other_ranks[position] for position in positions if other_ranks[position] > shard.rank)
    return [shard for shard in shards if shard.rank not in replica_ranks]


def find_shards_with_same_rows(
    columns: Sequence[Tensor], shards: Sequence[Shard], row_limit: int | None
) -> list[tuple[Shard, Shard]]:
    """Return pairs of shards whose rows are equal in all `columns`, in any order.

    Args:
        columns: from `flatten_columns`.
        shards: the shards to compare.
        row_limit: if not None, a shard holds only this many rows for certain: those with the lowest hashes.
    """
    if len({shard.seen_count for shard in shards}) == len(shards):
        return []
    if row_limit is None:
        # Two features of each column are enough to tell most shards apart.
        sampled_hashes = hash_rows(*(column[:, :: (column.shape[1] + 1) // 2] for column in columns))
        checksums = {int(sampled_hashes[shard.rows.start : shard.rows.stop].sum()) for shard in shards}
        if len(checksums) == len(shards):
            return []
    hashes = hash_rows(*columns)
    first_by_checksum: dict[tuple[int, int], Shard] = {}
    pairs = []
    for shard in shards:
        lowest_hashes = hashes[shard.rows.start : shard.rows.stop].sort().values[:row_limit]
        first = first_by_checksum.setdefault((shard.seen_count, int(lowest_hashes.sum())), shard)
        # Different samples that take only a few values may be distributed evenly by chance.
        if first is not shard and len(lowest_hashes.unique()) > max(len(lowest_hashes) // 2, 2):
            pairs.append((first, shard))
    return pairs


def _find_replicas(columns: Sequence[Tensor], rows: Tensor, other_rows: Tensor) -> list[int]:
    """Return the positions in the `[shards, m]` `other_rows` of the replicas of the `[m]` `rows`."""
    candidates = torch.arange(len(other_rows))
    for compared in (sample_positions(len(rows), _SAMPLED_ROW_COUNT), slice(None)):  # the sample rejects most shards
        for column in columns:
            is_match = match_rows(column, rows[compared], other_rows[candidates][:, compared])
            candidates = candidates[is_match.all(1)]
            if not len(candidates):
                return []
    for column in columns:
        if separated := _select_separated(column, rows, other_rows, candidates):
            return separated
    return [
        position
        for position in candidates.tolist()
        if not any(compute_differences(column, rows, other_rows[position]).any() for column in columns)
    ]


def _select_separated(column: Tensor, rows: Tensor, other_rows: Tensor, candidates: Tensor) -> list[int]:
    """Return the largest set of `candidates` that is much closer to `rows` than any other shard or adjacent row is."""
    positions = sample_positions(len(rows), _SAMPLED_ROW_COUNT)
    gaps = compute_differences(column, rows[positions], other_rows[:, positions]).median(1).values
    adjacent_gap = torch.inf
    if len(rows) > 1:
        later = positions[positions > 0]
        adjacent_gap = compute_differences(column, rows[later], rows[later - 1]).median().item()
    selected = sorted(candidates.tolist(), key=lambda position: gaps[position].item())
    while selected:
        other_gaps = gaps.index_fill(0, torch.tensor(selected), torch.inf)
        if _ADJACENT_ROW_MARGIN * gaps[selected[-1]].item() < min(adjacent_gap, other_gaps.min().item()):
            break
        selected.pop()
    return selected
