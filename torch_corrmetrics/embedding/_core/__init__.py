"""The base classes, the stored samples and the shared neighbour search of the embedding metrics."""
