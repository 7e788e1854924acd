"""Compilation, caching and launching of kernels: numba, Triton and KeOps."""
