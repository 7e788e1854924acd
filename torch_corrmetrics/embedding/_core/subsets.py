"""`max_samples`: a uniform random subset, kept in bounded memory, that is the same for every embedding of a dataset.

The subset is the rows of lowest priority, and a row's priority is a hash of its id. Without ids there are two
priorities. The hash of the row of `x_high` is independent of the order of arrival, but selects equal rows together. So
if either selection contains equal rows, or there is no `x_high`, the hash of the arrival number is used instead.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from torch_corrmetrics._engine.hashing import hash_integers, hash_rows
from torch_corrmetrics._engine.sparse import csr
from torch_corrmetrics._metric import table

# A column is stored in chunks, so that evicting a row copies only its chunk. Every update visits every chunk.
_CHUNK_COUNT = 128
_MIN_CHUNK_BYTES = {"cpu": 2**18, "cuda": 2**27}


def get_ids(rows: Mapping[str, Tensor]) -> Tensor | None:
    """Return the samples' `index`, else their positions in a precomputed matrix, else None."""
    return rows.get("index", rows.get("position"))


def compute_priorities(rows: Mapping[str, Tensor], uses_x_high: bool) -> Tensor:
    """Return `[n, 1]` priorities by id or by arrival, or `[n, 2]` priorities by arrival and by value."""
    ids = get_ids(rows)
    if ids is not None:
        return hash_integers(ids)[:, None]
    arrival = rows.get("arrival")
    if arrival is None:
        arrival = torch.arange(table.count_rows(rows), device=_get_device(rows))
    if not uses_x_high:
        return hash_integers(arrival)[:, None]
    return torch.stack([hash_integers(arrival), hash_rows(rows["x_high"])], 1)


def select_subset(rows: Mapping[str, Tensor], size: int, uses_x_high: bool) -> table.Table:
    """Return the `size` rows of the subset."""
    priorities = compute_priorities(rows, uses_x_high).cpu().numpy()
    is_selected = _mask_lowest(priorities[:, 0], size)
    if priorities.shape[1] == 2:
        is_selected_by_value = _mask_lowest(priorities[:, 1], size)
        value_hashes = priorities[is_selected | is_selected_by_value, 1]
        if len(np.unique(value_hashes)) == len(value_hashes):
            is_selected = is_selected_by_value
    return table.take(rows, _find_indices(is_selected, _get_device(rows)))


def evict_rows(
    stored: Mapping[str, list[Tensor]], batch: Mapping[str, Tensor], size: int, first_update_size: int | None
) -> dict[str, list[Tensor]]:
    """Add `batch` to the `stored` chunks, and drop the rows that no priority selects. Return the changed columns.

    On several ranks `first_update_size` is set. That update and `batch` are then kept, since they reveal padding.
    """
    priorities = torch.cat([*stored["priority"], batch["priority"]]).cpu().numpy()
    is_retained = np.any([_mask_lowest(column, size) for column in priorities.T], axis=0)
    if "arrival" in batch:  # the last row gives the row count, and the first lets a merge detect a repeated state
        is_retained[[0, -1]] = True
    if first_update_size is not None:
        is_retained[:first_update_size] = True
        is_retained[-table.count_rows(batch) :] = True
    if not is_retained[-table.count_rows(batch) :].any():
        return {}
    return {name: _rebuild_chunks(stored[name], new_rows, is_retained) for name, new_rows in batch.items()}


def _mask_lowest(priorities: np.ndarray, count: int) -> np.ndarray:
    """Return a mask of the `count` lowest priorities. Of equal priorities, the earlier are selected."""
    if count >= len(priorities):
        return np.ones(len(priorities), dtype=bool)
    cutoff = np.partition(priorities, count - 1)[count - 1]
    mask = priorities < cutoff
    missing_count = count - np.count_nonzero(mask)
    mask[np.flatnonzero(priorities == cutoff)[:missing_count]] = True
    return mask


def _rebuild_chunks(chunks: list[Tensor], new_rows: Tensor, is_retained: np.ndarray) -> list[Tensor]:
    """Return the chunks of one column without the evicted rows, and with a copy of the retained `new_rows`."""
    new_values = new_rows.values() if csr.is_csr(new_rows) else new_rows
    row_bytes = max(new_values.nbytes // len(new_rows), 1)
    min_chunk_bytes = _MIN_CHUNK_BYTES.get(new_rows.device.type, _MIN_CHUNK_BYTES["cpu"])
    chunk_size = max(min_chunk_bytes // row_bytes, 1 + int(np.count_nonzero(is_retained)) // _CHUNK_COUNT)
    result: list[Tensor] = []
    start = 0
    for chunk in (*chunks, new_rows):
        mask = is_retained[start : start + chunk.shape[0]]
        start += chunk.shape[0]
        if chunk is not new_rows and mask.all():
            parts = [chunk]
        else:
            indices = _find_indices(mask, chunk.device)
            parts = [_copy_rows(chunk, indices[i : i + chunk_size]) for i in range(0, len(indices), chunk_size)]
        for part in parts:
            if result and result[-1].shape[0] + part.shape[0] <= chunk_size:
                result[-1] = table.concatenate([result[-1], part])
            else:
                result.append(part)
    return result


def _copy_rows(column: Tensor, indices: Tensor) -> Tensor:
    return csr.select_rows(column, indices) if csr.is_csr(column) else column.index_select(0, indices)


def _find_indices(mask: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(np.flatnonzero(mask)).to(device)


def _get_device(rows: Mapping[str, Tensor]) -> torch.device:
    return next(iter(rows.values())).device
