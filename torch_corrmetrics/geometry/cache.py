"""Caches of bounded size, so that a mesh that arrives as new tensors in every epoch is solved once."""

import os
import threading
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from torch_corrmetrics._engine import memory


@dataclass
class _CacheEntry[Value]:
    key: Hashable  # the stored key object, which is cheaper to look up again than an equal one
    value: Value
    size: int


class BoundedCache[Value]:
    """A thread-safe LRU cache whose entries' sizes add up to at most `capacity`."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.clear()
        if hasattr(os, "register_at_fork"):  # another thread may hold the lock when a DataLoader forks
            os.register_at_fork(after_in_child=self._reset_lock)

    def clear(self) -> None:
        """Remove all entries."""
        self.size = 0
        self._entries: OrderedDict[Hashable, _CacheEntry[Value]] = OrderedDict()
        self._reset_lock()

    def get(self, key: Hashable) -> Value | None:
        """Return the value for `key`, or None."""
        with self._lock:
            entry = self._entries.get(key)
            if entry is None:
                return None
            self._entries.move_to_end(entry.key)
            return entry.value

    def put(self, key: Hashable, value: Value, size: int) -> None:
        """Store the value, unless it alone exceeds the capacity."""
        with self._lock:
            if size > self.capacity or key in self._entries:
                return
            self._entries[key] = _CacheEntry(key, value, size)
            self.size += size
            self._evict_entries()

    def add_size(self, key: Hashable, extra_size: int) -> None:
        """Increase the size of the entry that has this key object, if any. It is evicted if it exceeds the capacity."""
        with self._lock:
            entry = self._entries.get(key)
            if entry is None or entry.key is not key:
                return
            entry.size += extra_size
            self.size += extra_size
            self._entries.move_to_end(key, last=entry.size <= self.capacity)
            self._evict_entries()

    def _evict_entries(self) -> None:
        while self.size > self.capacity:
            _, entry = self._entries.popitem(last=False)
            self.size -= entry.size

    def _reset_lock(self) -> None:
        self._lock = threading.Lock()


class RowStore:
    """Rows of one `[n, n]` distance matrix: all of them at once, or rows as they are solved, up to a capacity.

    Attributes:
        capacity: how many rows fit.
        row_count: how many are stored.
        row_indices: for each vertex, the index of its row in `table`, or −1.
    """

    def __init__(self, vertex_count: int, device: torch.device) -> None:
        max_bytes = ROW_CACHE.capacity
        if device.type != "cpu":
            max_bytes = min(max_bytes, memory.get_scratch_bytes(device))
        self.vertex_count = vertex_count
        self.device = device
        self.capacity = min(vertex_count, max_bytes // (8 * vertex_count))
        self.row_count = 0
        self.row_indices = np.full(vertex_count, -1)

    @cached_property
    def table(self) -> Tensor:
        """`[capacity, n]`, the rows."""
        with torch.inference_mode(False):  # it may be written to again outside inference mode
            return torch.empty(self.capacity, self.vertex_count, dtype=torch.float64, device=self.device)

    def add_row(self, source: int, row: Tensor) -> None:
        """Store the row of `source`, unless the store is full."""
        row_index = self.row_count
        if row_index < self.capacity:
            self.row_count += 1
            self.table[row_index] = row
            self.row_indices[source] = row_index

    def set_matrix(self, matrix: Tensor) -> None:
        """Store all rows."""
        self.table = matrix
        self.row_indices = np.arange(self.vertex_count)
        self.row_count = self.vertex_count


def count_bytes(value: object) -> int:
    """Return the bytes of the arrays in a value. An object that holds other memory reports it as `nbytes`."""
    if hasattr(value, "nbytes"):
        return int(value.nbytes)
    parts = value if isinstance(value, tuple) else getattr(value, "__dict__", {}).values()
    return sum(map(count_bytes, parts))


ROW_CACHE: BoundedCache[RowStore] = BoundedCache(capacity=512 * memory.MIB)
