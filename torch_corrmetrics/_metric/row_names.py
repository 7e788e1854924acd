"""Checks by their row names that data frames list their samples in the same order."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np


def is_named_index(index: Any) -> bool:
    """Return whether a pandas index holds names: values that are mostly distinct, and do not count from 0 or 1."""
    if not index.is_unique:
        return 2 * len(index.unique()) > len(index)
    values = np.asarray(index)
    if values.dtype.kind not in "iuf":
        if len(values) and str(values[0]) not in ("0", "1"):  # avoids converting millions of names to text
            return True
        values = values.astype(str)
    counters = (np.arange(start, start + len(values)).astype(values.dtype) for start in (0, 1))
    return not any(np.array_equal(values, counter) for counter in counters)


def check_same_order(inputs: Mapping[str, Any]) -> None:
    """Raise if a row name has different positions in two of the inputs that are data frames or series."""
    pandas = sys.modules.get("pandas")
    if pandas is None:
        return
    indexes = [
        (name, value.index) for name, value in inputs.items() if isinstance(value, pandas.DataFrame | pandas.Series)
    ]
    if all(index.equals(indexes[0][1]) for _, index in indexes[1:]):
        return
    named_indexes = [(name, index) for name, index in indexes if is_named_index(index)]
    for name, index in named_indexes[1:]:
        _compare_indexes(*named_indexes[0], name, index)


def _compare_indexes(first_name: str, first_index: Any, name: str, index: Any) -> None:
    distinct_names = first_index.unique()
    first_codes = distinct_names.get_indexer(first_index)
    codes = distinct_names.get_indexer(index)  # −1 for a name that `first_index` lacks
    shared_count = min(len(first_codes), len(codes))
    is_moved = codes >= 0
    is_moved[:shared_count] &= codes[:shared_count] != first_codes[:shared_count]
    if not is_moved.any():
        return
    row = np.argmax(is_moved)
    message = (
        f"`{first_name}` and `{name}` list their rows in different orders: {index[row]!r} is row "
        f"{np.argmax(first_codes == codes[row])} of one and row {row} of the other."
    )
    for candidate in (first_index, index):
        if not candidate.is_unique:
            repeated_name = candidate[candidate.duplicated()][0]
            raise ValueError(f"{message} The name {repeated_name!r} repeats, so make the names unique to align them.")
    raise ValueError(f"{message} Pass `{name}.loc[{first_name}.index]`.")
