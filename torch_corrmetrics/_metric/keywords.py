"""Detects misspelled keyword arguments."""

import difflib
from collections.abc import Collection

# The similarity of `index` to `indx` is 0.89. To `indexes`, which other libraries' metrics take, it is 0.83.
_MIN_SIMILARITY = 0.85


def make_unknown_keyword_error(name: str, function_name: str, expected: Collection[str]) -> TypeError:
    """Return the error for the keyword `name`, which is not among the `expected` keywords of a function."""
    message = f"{function_name} got the unknown keyword `{name}`; it takes {', '.join(expected)}."
    if close_matches := difflib.get_close_matches(name, expected, n=1):
        message += f" Did you mean `{close_matches[0]}`?"
    return TypeError(message)


def normalize_spelling(name: str) -> str:
    """Return `name` in lower case and without underscores."""
    return name.replace("_", "").lower()


def check_keyword_spelling(names: Collection[str], expected: Collection[str], function_name: str) -> None:
    """Raise if one of the `names` is not expected, but is similar to an expected keyword that is absent."""
    absent_names = [normalize_spelling(name) for name in expected if name not in names]
    for name in names:
        if name in expected:
            continue
        if difflib.get_close_matches(normalize_spelling(name), absent_names, n=1, cutoff=_MIN_SIMILARITY):
            raise make_unknown_keyword_error(name, function_name, expected)
