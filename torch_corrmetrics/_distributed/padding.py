"""Finds the rows that a data loader repeats so that all ranks get the same number.

`DistributedSampler` assigns rows to the ranks round-robin, and Accelerate assigns whole batches round-robin. Both wrap
to the start of the epoch when the dataset ends. So under the right one of these two layouts, the padding is a suffix
of the epoch that equals its prefix.
"""

from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

from torch_corrmetrics._distributed.row_comparison import (
    TOLERANCE,
    Shard,
    compute_differences,
    estimate_scale,
    find_close_rows,
    match_rows,
    sample_positions,
)

# A suffix is a copy of the prefix only if every other run of rows differs this many times more from that prefix.
_UNIQUENESS_MARGIN = 16
_PROBE_COUNT = 16  # the rows of a run that this test compares
_CANDIDATE_COUNT = 4  # of the longest suffixes, and of the closest


class Padding(NamedTuple):
    """The indices of the padding rows. `is_ambiguous` says that there are none, but only for lack of evidence."""

    rows: Tensor
    is_ambiguous: bool


class PaddingMatch(Enum):
    """How a suffix of the epoch compares with the prefix of the same length."""

    DISTINCT = auto()
    AMBIGUOUS = auto()  # it matches, and so does another run of rows
    COPY = auto()


def find_padding(columns: Sequence[Tensor], shards: Sequence[Shard], has_sample_column: bool = False) -> Padding:
    """Find the padding of an epoch that ran on several ranks.

    Args:
        columns: from `flatten_columns`, the inputs that tell samples apart, with the most reliable first.
        shards: without replicas.
        has_sample_column: whether equality in `columns[0]` alone identifies a sample.
    """
    seen_count = sum(shard.seen_count for shard in shards)
    padding_rows = torch.empty(0, dtype=torch.int64)
    is_ambiguous = False
    if not _is_row_repeated(columns[0], torch.tensor(shards[-1].rows[-1])):  # any padding ends with this row
        return Padding(padding_rows, is_ambiguous)
    for epoch_order, lengths in _iterate_layouts(shards):
        for length in _select_candidates(columns[0], epoch_order, lengths[lengths > len(padding_rows)]):
            # Dropout changes the outputs for a repeated sample. Repeated inputs with other outputs are still taken for
            # padding if there are very few, or if they identify the sample and are a minority of the epoch.
            is_short = length < len(shards)
            may_outputs_differ = is_short or (has_sample_column and 2 * length < seen_count)
            match = _compare_with_prefix(columns, epoch_order, length, may_outputs_differ)
            is_ambiguous |= match is PaddingMatch.AMBIGUOUS
            if match is PaddingMatch.COPY:
                padding_rows = epoch_order[-length:]
                break
    return Padding(padding_rows, is_ambiguous and not len(padding_rows))


def _is_row_repeated(column: Tensor, row: Tensor) -> bool:
    """Return whether another row may match `row`. The tolerance is generous, since the scale varies between rows."""
    tolerance = 4 * TOLERANCE * estimate_scale(column, row)
    return len(find_close_rows(column, row, torch.arange(len(column)), tolerance)) > 1


def _iterate_layouts(shards: Sequence[Shard]) -> Iterator[tuple[Tensor, Tensor]]:
    """For each layout that fits the shards, yield the row indices in epoch order and the possible padding lengths."""
    rows = [shard.get_update_rows() for shard in shards]
    if len({(shard.seen_count, len(shard_rows)) for shard, shard_rows in zip(shards, rows, strict=True)}) == 1:
        yield torch.stack(rows, dim=1).flatten(), torch.arange(1, len(shards))

    if len({len(shard.update_sizes) for shard in shards}) > 1:
        return
    sizes = torch.tensor([shard.update_sizes for shard in shards])
    steps = torch.cat([torch.repeat_interleave(shard_sizes) for shard_sizes in sizes])
    epoch_order = torch.cat(rows)[steps.argsort(stable=True)]
    lengths = torch.arange(1, len(shards) * int(sizes.max()))
    has_one_step = sizes.shape[1] == 1
    if len(shards) == 1:
        # All ranks held this shard. Padding causes that only if one batch holds the dataset a whole number of times.
        if has_one_step:
            yield epoch_order, lengths[lengths % (len(epoch_order) - lengths) == 0]
    elif bool((sizes == sizes[0]).all()):
        yield epoch_order, lengths
        if has_one_step:  # the caller may have concatenated each rank's batches, whose size divides the update's
            batch_sizes = torch.arange(2, max(len(rows[0]), 2))
            for batch_size in batch_sizes[len(rows[0]) % batch_sizes == 0].tolist():
                batches = torch.stack(rows).view(len(shards), -1, batch_size)
                yield batches.transpose(0, 1).flatten(), torch.arange(1, len(shards) * batch_size)
    elif not has_one_step:  # batches of varying size are repeated whole
        yield epoch_order, sizes[1:, -1].flip(0).cumsum(0)


def _select_candidates(column: Tensor, epoch_order: Tensor, lengths: Tensor) -> list[int]:
    """Return a few of the `lengths` whose suffix starts with a match of the first row, in descending order."""
    if not len(lengths):
        return []
    first_row = epoch_order[0]
    tolerance = TOLERANCE * estimate_scale(column, first_row)
    lengths = lengths[find_close_rows(column, first_row, epoch_order[-lengths], tolerance)]
    if not len(lengths):
        return []
    differences = compute_differences(column, first_row, epoch_order[-lengths])
    # A dataset shorter than a batch repeats several times, and its longest match is right. A smooth recording has many
    # approximate matches, and its closest is right.
    closest = lengths[differences.argsort()[:_CANDIDATE_COUNT]]
    return sorted({*lengths[-_CANDIDATE_COUNT:].tolist(), *closest.tolist()}, reverse=True)


def _compare_with_prefix(
    columns: Sequence[Tensor], epoch_order: Tensor, length: int, may_outputs_differ: bool
) -> PaddingMatch:
    prefix = epoch_order[:length]
    suffix = epoch_order[-length:]
    dataset_size = len(epoch_order) - length
    # Only the first half of the prefix is probed, so that a constant run at both ends of a recording is not unique.
    probes = sample_positions(min((length + 1) // 2, dataset_size), _PROBE_COUNT).tolist()
    competing_offsets = torch.arange(1, dataset_size)  # where other runs start that match the prefix as closely
    input_difference = compute_differences(columns[0], prefix, suffix).max().item()
    for column in columns:
        if not match_rows(column, prefix, suffix).all():
            is_possible_copy = input_difference == 0 and may_outputs_differ
            return PaddingMatch.AMBIGUOUS if is_possible_copy else PaddingMatch.DISTINCT
        for probe in probes:
            if not len(competing_offsets):
                break
            threshold = _UNIQUENESS_MARGIN * compute_differences(column, prefix[probe], suffix[probe]).item()
            competing_rows = epoch_order[competing_offsets + probe]
            competing_offsets = competing_offsets[find_close_rows(column, prefix[probe], competing_rows, threshold)]
        if input_difference == 0 and may_outputs_differ and not len(competing_offsets):
            break
    if not len(competing_offsets):
        return PaddingMatch.COPY
    is_nearly_exact = input_difference <= TOLERANCE**2 * estimate_scale(columns[0], prefix[0])
    return PaddingMatch.AMBIGUOUS if is_nearly_exact else PaddingMatch.DISTINCT  # else they are just close neighbors
