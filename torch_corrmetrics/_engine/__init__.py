"""The few heavy operations: neighbour search, sums over all pairs, shortest paths."""
