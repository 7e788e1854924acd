"""Operations that torch lacks for 2-D CSR tensors. The entries of each row are sorted by column, without duplicates."""

import warnings
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torch_corrmetrics._engine.memory import check_fits

BLOCK_ENTRY_COUNT = 2**20


def is_csr(tensor: Tensor) -> bool:
    """Return whether `tensor` has the CSR layout."""
    return tensor.layout == torch.sparse_csr


def from_parts(offsets: Tensor, columns: Tensor, values: Tensor, width: int) -> Tensor:
    """Return the CSR tensor whose rows start at `offsets`. It shares the memory of the arguments where it can."""
    index_dtype = torch.int32 if max(len(values), width) < 2**31 else torch.int64
    shape = (len(offsets) - 1, width)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse ")  # torch warns that the layout is in beta
        return torch.sparse_csr_tensor(
            offsets.to(index_dtype),
            columns.to(index_dtype),
            values,
            shape,
            device=values.device,
            check_invariants=False,
        )


def from_tensor(tensor: Tensor) -> Tensor:
    """Convert a 2-D tensor of any layout. Duplicate entries are summed."""
    if is_csr(tensor):
        # torch accepts unsorted rows from SciPy. In a sorted tensor, the column falls only where a row starts.
        columns = tensor.col_indices()
        descents = (columns[1:] <= columns[:-1]).nonzero()[:, 0] + 1
        if bool(torch.isin(descents, tensor.crow_indices()).all()):
            return tensor
        indices = torch.stack([compute_entry_rows(tensor), columns])
        tensor = torch.sparse_coo_tensor(
            indices, tensor.values(), tensor.shape, device=indices.device, check_invariants=False
        )
    entries = tensor.to_sparse_coo().coalesce()
    rows, columns = entries.indices()
    offsets = torch.searchsorted(rows.contiguous(), torch.arange(len(tensor) + 1, device=tensor.device))
    return from_parts(offsets, columns, entries.values(), tensor.shape[1])


def from_ranges(starts: Tensor, stops: Tensor, columns: Tensor, values: Tensor, width: int) -> Tensor:
    """Return a copy of the rows whose entries range from `starts` to `stops`."""
    lengths = (stops - starts).long()
    offsets = compute_offsets(lengths)
    new_columns = columns.new_empty(int(offsets[-1]))
    new_values = values.new_empty(len(new_columns))
    for rows in split_rows(offsets):
        start, stop = offsets[[rows.start, rows.stop]].tolist()
        indices = torch.repeat_interleave(starts[rows] - offsets[rows], lengths[rows], output_size=stop - start)
        indices += torch.arange(start, stop, device=values.device)
        torch.index_select(columns, 0, indices, out=new_columns[start:stop])
        torch.index_select(values, 0, indices, out=new_values[start:stop])
    return from_parts(offsets, new_columns, new_values, width)


def from_row_lengths(lengths: list[Tensor], columns: list[Tensor], values: list[Tensor], width: int) -> Tensor:
    """Return one CSR tensor, given the row lengths, the columns and the values of each of its parts."""
    return from_parts(compute_offsets(torch.cat(lengths)), torch.cat(columns), torch.cat(values), width)


def concatenate(parts: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """Concatenate the rows of CSR and dense tensors into a CSR tensor."""
    parts = [part if is_csr(part) else from_tensor(part) for part in parts]
    return from_row_lengths(
        [part.crow_indices().diff() for part in parts],
        [part.col_indices() for part in parts],
        [part.values().to(dtype) for part in parts],
        parts[0].shape[1],
    )


def compute_entry_rows(tensor: Tensor) -> Tensor:
    """Return the row index of each entry."""
    return torch.repeat_interleave(tensor.crow_indices().diff().long())


def count_nonzero(tensor: Tensor) -> Tensor:
    """Return the number of nonzero entries of each row. Stored zeros are not counted."""
    return torch.bincount(compute_entry_rows(tensor)[tensor.values() != 0], minlength=len(tensor))


def select_rows(tensor: Tensor, rows: Tensor | slice) -> Tensor:
    """Return a CSR copy of some rows."""
    offsets = tensor.crow_indices()
    return from_ranges(offsets[:-1][rows], offsets[1:][rows], tensor.col_indices(), tensor.values(), tensor.shape[1])


def get_dense_rows(tensor: Tensor, rows: Tensor | slice) -> Tensor:
    """Return some rows of a CSR or dense tensor as a dense tensor."""
    if not is_csr(tensor):
        return tensor[rows]
    selected = select_rows(tensor, rows)
    check_fits(selected.numel() * selected.itemsize, selected.device, f"A dense copy of {len(selected):,} sparse rows")
    output = selected.values().new_zeros(selected.shape)
    return output.index_put_((compute_entry_rows(selected), selected.col_indices().long()), selected.values())


def split_rows(offsets: Tensor, entry_count: int = BLOCK_ENTRY_COUNT) -> Iterator[slice]:
    """Return consecutive slices of the rows, with about `entry_count` entries each."""
    block_offsets = torch.arange(0, max(int(offsets[-1]), 1), entry_count, device=offsets.device, dtype=offsets.dtype)
    boundaries = sorted({0, *torch.searchsorted(offsets, block_offsets).tolist(), len(offsets) - 1})
    return map(slice, boundaries, boundaries[1:])


def compute_offsets(lengths: Tensor) -> Tensor:
    """Return the `[n + 1]` offsets of rows with these lengths."""
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
