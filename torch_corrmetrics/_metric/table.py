"""Operations on a table, the form of every metric's state: a dict of columns with one row per sample or shape pair."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from torch_corrmetrics._engine import memory
from torch_corrmetrics._engine.sparse import csr

type Table = dict[str, Tensor]
type Layout = dict[str, list[int]]  # the shape of one row of each column


def count_rows(table: Mapping[str, Tensor]) -> int:
    """Return the number of rows."""
    return next(iter(table.values())).shape[0] if table else 0


def take_column(column: Tensor, rows: Tensor | slice) -> Tensor:
    """Return some rows of a dense or sparse column."""
    return csr.select_rows(column, rows) if csr.is_csr(column) else memory.select_rows(column, rows)


def take(table: Mapping[str, Tensor], rows: Tensor | slice) -> Table:
    """Return some rows of every column."""
    return {name: take_column(column, rows) for name, column in table.items()}


def split(table: Mapping[str, Tensor], sizes: Sequence[int]) -> list[Table]:
    """Return consecutive batches with `sizes` rows. Empty batches are omitted."""
    return [take(table, slice(start, stop)) for start, stop in pairwise(accumulate(sizes, initial=0)) if stop > start]


def copy(table: Mapping[str, Tensor]) -> Table:
    """Return a copy that shares no memory with `table`."""
    return {
        name: column.clone() if csr.is_csr(column) else column.detach().clone(memory_format=torch.contiguous_format)
        for name, column in table.items()
    }


def get_layout(table: Mapping[str, Tensor]) -> Layout:
    """Return the shape of one row of each column."""
    return {name: list(column.shape[1:]) for name, column in table.items()}


def merge_layouts(
    layouts: Mapping[str, Layout],
    optional_columns: Collection[str],
    describe_column: Callable[[str, Collection[str]], str],
) -> Layout:
    """Return the layout of the concatenation of several tables, or raise if they are incompatible.

    Args:
        layouts: the tables' layouts, keyed by a description of their source.
        optional_columns: these are dropped, rather than refused, if only some tables have them.
        describe_column: names the user's input behind a column, given the columns of a table that lacks it.
    """
    (first_source, merged), *others = layouts.items()
    for source, layout in others:
        for name in sorted((merged.keys() ^ layout.keys()).difference(optional_columns)):
            if name in merged:
                problem = f"{describe_column(name, layout)} is present in {first_source} but absent from {source}"
            else:
                problem = f"{describe_column(name, merged)} is present in {source} but absent from {first_source}"
            raise ValueError(f"{problem}. Pass the same inputs to every update, or call reset() in between.")
        merged = {name: shape for name, shape in merged.items() if name in layout}
        for name, shape in merged.items():
            if shape != layout[name]:
                raise ValueError(
                    f"`{name}` has rows of shape {layout[name]} in {source}, but {shape} in {first_source}. "
                    "The width must not change."
                )
    return merged


def get_common_dtype(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """Return a dtype that represents all values of `dtypes`. torch would promote int64 and float16 to float16."""
    distinct_dtypes = set(dtypes)
    if len(distinct_dtypes) == 1:
        return distinct_dtypes.pop()
    return torch.float64 if any(dtype.is_floating_point for dtype in distinct_dtypes) else torch.int64


def concatenate(parts: Sequence[Tensor]) -> Tensor:
    """Concatenate the parts of one column. A single part is returned without a copy."""
    if len(parts) == 1:
        return parts[0]
    dtype = get_common_dtype(part.dtype for part in parts)
    if any(map(csr.is_csr, parts)):
        return csr.concatenate(parts, dtype)
    row_count = sum(part.shape[0] for part in parts)
    output = memory.empty((row_count, *parts[0].shape[1:]), dtype, parts[0].device)
    return torch.cat([part.to(dtype) for part in parts], out=output)
