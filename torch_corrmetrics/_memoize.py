"""Caches the values that are derived from an object, on that object."""

from collections.abc import Callable
from functools import cached_property
from typing import Any


class Memoized:
    """A mixin that caches functions of the instance which take arguments, or which other modules define."""

    @cached_property
    def _memoized_values(self) -> dict[tuple[Any, ...], Any]:
        return {}

    def get_or_compute[T](self, compute: Callable[..., T], *arguments: Any) -> T:
        """Return `compute(self, *arguments)`, which is computed on the first call. The result must not be modified.

        `compute` and `arguments` form the cache key, so `compute` must be a named function and `arguments` hashable.
        """
        key = (compute, *arguments)
        if key not in self._memoized_values:
            self._memoized_values[key] = compute(self, *arguments)
        return self._memoized_values[key]
