"""Hashes of rows that depend only on their values, not on their position, dtype, layout or device.

The hashes break ties between equal distances and select random subsets, so changing them would change scores.
"""

from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_corrmetrics._engine.sorting import argsort
from torch_corrmetrics._engine.sparse import csr

SPLITMIX_CONSTANTS = (
    -0x61C8864680B583EB,
    -0x40A7B892E31B1A47,
    -0x6B2FB644ECCEEE15,
)  # the constants of SplitMix64, as int64


def hash_integers(values: Tensor) -> Tensor:
    """Map int64 values bijectively to pseudo-random ones."""
    increment, *multipliers = SPLITMIX_CONSTANTS
    hashes = values + increment
    for multiplier in multipliers:
        hashes ^= (hashes >> 32).bitwise_and_(0xFFFFFFFF)  # a logical shift, which int64 lacks
        hashes *= multiplier
    return hashes


def hash_rows(*tensors: Tensor) -> Tensor:
    """Return an int64 hash per row, of its values in all the dense or CSR `[n, ...]` tensors."""
    hashes = torch.zeros(len(tensors[0]), dtype=torch.int64, device=tensors[0].device)
    for tensor in tensors:
        hashes = hash_integers(hashes + (_sum_sparse_terms(tensor) if csr.is_csr(tensor) else _sum_dense_terms(tensor)))
    return hashes


def hash_rows_uniquely(points: Tensor) -> Tensor:
    """Return an int64 hash per row that is equal only for equal rows. It reads more columns only after a collision."""
    width = points.shape[1]
    first_step, *steps = sorted({max(width // 4, 1), max(width // 64, 1), 1}, reverse=True)
    hashes = _hash_strided_columns(points, slice(None), first_step)
    for step in steps:
        rows = find_repeated_rows(hashes, argsort(hashes))
        if not len(rows):
            break
        # Zeros add nothing to a hash, so the new hash alone could equal that of another row's fewer columns.
        hashes[rows] = hash_integers(hashes[rows]) ^ _hash_strided_columns(points, rows, step)
    return hashes


def find_repeated_rows(hashes: Tensor, order: Tensor) -> Tensor:
    """Return the rows whose hash occurs more than once, in ascending order. `order` sorts the hashes."""
    sorted_hashes = hashes.index_select(0, order)
    equals_next = sorted_hashes[1:] == sorted_hashes[:-1]
    if not equals_next.any():
        return order[:0]
    is_repeated = pad(equals_next, (1, 0)) | pad(equals_next, (0, 1))
    return torch.empty_like(is_repeated).scatter_(0, order, is_repeated).nonzero()[:, 0]


def argsort_hashes(hashes: Tensor) -> tuple[Tensor, Tensor]:
    """Return a pseudo-random order of the rows, and the rows whose hash occurs more than once.

    Those are rehashed with their occurrence number, so they are not adjacent. `hashes[order]` does not depend on the
    order of the input.
    """
    order = argsort(hashes)
    duplicates = find_repeated_rows(hashes, order)
    if not len(duplicates):
        return order, duplicates
    sorted_hashes, duplicate_order = hashes[duplicates].sort(stable=True)
    occurrences = torch.arange(len(duplicates), device=order.device) - torch.searchsorted(sorted_hashes, sorted_hashes)
    unique_hashes = hashes.index_put((duplicates[duplicate_order],), hash_integers(sorted_hashes + occurrences))
    return argsort(unique_hashes), duplicates


def sample_row_indices(n: int, count: int, seed: int, device: torch.device) -> Tensor:
    """Return `count` distinct indices below `n`, in a pseudo-random order that is the same on every device."""
    sort_keys = hash_integers(hash_integers(torch.arange(n, device=device)) ^ seed % 2**63)
    return argsort(sort_keys) if count >= n else sort_keys.topk(count, largest=False).indices


def sample_integers(limit: int, seeds: Tensor) -> Tensor:
    """Return a pseudo-random integer from 0 to `limit − 1` for each int64 seed."""
    return (hash_integers(seeds) >> 16) % limit


def _sum_dense_terms(tensor: Tensor) -> Tensor:
    """Return each row's sum of terms, minus that of a zero row. A sparse row therefore needs only its entries."""
    width = tensor.shape[1:].numel()
    salts, zero_row_sum = _compute_salts(width, tensor.device)
    blocks = tensor.reshape(len(tensor), width).split(max(_get_block_size(tensor.device) // max(width, 1), 1))
    return torch.cat([_compute_terms(block, salts).sum(1) for block in blocks]).sub_(zero_row_sum)


def _sum_sparse_terms(tensor: Tensor) -> Tensor:
    offsets = tensor.crow_indices().long()
    sums = torch.empty(len(tensor), dtype=torch.int64, device=tensor.device)
    for rows in csr.split_rows(offsets, _get_block_size(tensor.device)):
        block_offsets = offsets[rows.start : rows.stop + 1]
        entries = slice(*block_offsets[[0, -1]].tolist())
        salts = hash_integers(tensor.col_indices()[entries].long())
        terms = _compute_terms(tensor.values()[entries], salts).sub_(hash_integers(salts) >> 8)
        sums[rows] = pad(terms.cumsum_(0), (1, 0))[block_offsets - entries.start].diff()
    return sums


@lru_cache(maxsize=8)
def _compute_salts(width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the salt of each column, and the sum of the terms of a zero row."""
    salts = hash_integers(torch.arange(width, device=device))
    return salts, (hash_integers(salts) >> 8).sum()


def _compute_terms(values: Tensor, salts: Tensor) -> Tensor:
    bits = (values.double() + 0.0).view(torch.int64)  # adding 0 converts −0 to 0
    return hash_integers(bits.bitwise_xor_(salts)).bitwise_right_shift_(8)


def _hash_strided_columns(points: Tensor, rows: Tensor | slice, step: int) -> Tensor:
    """Return `hash_rows(points[rows, ::step])`, also for CSR points."""
    if not csr.is_csr(points):
        return hash_rows(points[:, ::step][rows])
    if step > 1:
        columns = points.col_indices()
        entries = torch.cat([block % step == 0 for block in columns.split(csr.BLOCK_ENTRY_COUNT)]).nonzero()[:, 0]
        offsets = torch.searchsorted(entries, points.crow_indices().long())
        points = csr.from_parts(offsets, columns[entries] // step, points.values()[entries], points.shape[1])
    return hash_rows(points)[rows]


def _get_block_size(device: torch.device) -> int:
    """Return the number of values to hash at once. On a CPU they stay in the cache."""
    return 2**24 if device.type == "cuda" else 2**17
