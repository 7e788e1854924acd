"""What a metric records about the sequence of its updates, to recognize padding and a missing `reset()`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor

from torch_corrmetrics._engine.hashing import hash_rows
from torch_corrmetrics._metric import table

DISTINCT_ROW_COUNT = 8
_MAX_PREFIX_LENGTH = 4096


@dataclass
class UpdateLog:
    """The updates of one rank since the last `reset()`.

    A metric that stores every row derives its log from the stored batches in `compute`. A metric with a row limit
    records it in `update`, in bounded memory.

    Attributes:
        update_sizes: the row count of each update; under a row limit, of the first and the last update only.
        seen_count: the total row count.
        prefix: the hashes of the first rows, up to the `DISTINCT_ROW_COUNT`th distinct one.
        matched_lengths: for each recurrence of `prefix` that is still in progress, the rows that have matched.
        restart_stop: the number of rows seen when `prefix` had first recurred from the start of an update.
        is_resumable: False if rows were dropped before `seen_count` was recorded.
    """

    update_sizes: list[int] = field(default_factory=list)
    seen_count: int = 0
    prefix: list[int] = field(default_factory=list)
    matched_lengths: list[int] = field(default_factory=list)
    restart_stop: int | None = None
    is_resumable: bool = True

    def record_update(self, row_count: int, samples: Tensor | None) -> None:
        """Record an update under a row limit. `samples` is the column that identifies its samples, if there is one."""
        self.update_sizes[1:] = [row_count]
        if samples is None:
            self.seen_count += row_count
            return
        hashed_count = len(self.prefix) if self._has_full_prefix() else _MAX_PREFIX_LENGTH
        self._match_prefix(hash_rows(table.take_column(samples, slice(hashed_count))).tolist(), row_count)

    def _has_full_prefix(self) -> bool:
        return len(set(self.prefix)) == DISTINCT_ROW_COUNT

    def _match_prefix(self, hashes: list[int], row_count: int) -> None:
        """Count an update of `row_count` rows, whose first rows have the `hashes`."""
        start = self.seen_count
        self.seen_count += row_count
        if not self._has_full_prefix():
            distinct_hashes = set(self.prefix)
            for row_hash in hashes[: _MAX_PREFIX_LENGTH - len(self.prefix)]:
                self.prefix.append(row_hash)
                distinct_hashes.add(row_hash)
                if len(distinct_hashes) == DISTINCT_ROW_COUNT:
                    break
            return
        matched_lengths = []
        for matched_length in (*self.matched_lengths, 0):
            expected = self.prefix[matched_length : matched_length + row_count]
            if self.restart_stop is not None or hashes[: len(expected)] != expected:
                continue
            if matched_length + len(expected) == len(self.prefix):
                self.restart_stop = start + len(expected)
            else:
                matched_lengths.append(matched_length + len(expected))
        self.matched_lengths = matched_lengths


def derive_update_log(update_sizes: Sequence[int], samples: Tensor | None) -> UpdateLog:
    """Return the log of a metric that has stored every row. `samples` is the column that identifies its samples."""
    log = UpdateLog(list(update_sizes))
    starts = list(accumulate(update_sizes, initial=0))[:-1]
    if samples is not None and len(starts) > 1:
        first_hashes = hash_rows(table.take_column(samples, torch.tensor(starts, device=samples.device)))
        if bool((first_hashes[1:] == first_hashes[0]).any()):
            hashes = hash_rows(samples).tolist()
            for start, row_count in zip(starts, update_sizes, strict=True):
                log._match_prefix(hashes[start : start + row_count], row_count)
    log.seen_count = sum(update_sizes)
    return log
