"""The evaluator's option `categories` and its input `category`."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch_corrmetrics.correspondence._core.inputs import MissingInputError


def validate_categories(categories: Any) -> tuple[str | int, ...]:
    """Return the option as a tuple, which is empty for None."""
    if categories is None:
        return ()
    is_collection = isinstance(categories, Iterable) and not isinstance(categories, str | set | frozenset)
    names = tuple(map(_convert_to_builtin, categories)) if is_collection else ()
    if not names or not all(isinstance(name, str | int) and name != "" for name in names):
        raise ValueError(f"`categories` must be a non-empty list of names or integers, but got {categories!r}.")
    if len(set(map(str, names))) < len(names):
        raise ValueError(f"`categories` must not repeat a name, but is {list(names)}.")
    return names


def encode_categories(category: Any, categories: Sequence[str | int], pair_count: int) -> list[int]:
    """Return the index in `categories` of each pair's category. `category` is one value, or one for each pair."""
    if category is None:
        raise MissingInputError(f"`update` needs a `category`, since `categories` is {list(categories)}.")
    category = _convert_to_builtin(category)
    values = list(map(_convert_to_builtin, category)) if isinstance(category, list | tuple) else [category]
    if len(values) not in (1, pair_count):
        raise ValueError(
            f"`category` must hold one value, or one for each of {pair_count} pairs, but has {len(values)}."
        )
    for value in values:
        if value not in categories:
            raise ValueError(f"`category` must be one of the `categories` {list(categories)}, but got {value!r}.")
    return [categories.index(value) for value in values] * (pair_count // len(values))


def _convert_to_builtin(value: Any) -> Any:
    """Convert a tensor, an array or a NumPy scalar to a list or a Python value."""
    return value.tolist() if hasattr(value, "tolist") else value
