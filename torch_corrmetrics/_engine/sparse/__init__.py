"""Sparse rows: `csr` stores them, and `space` computes their distances without a dense copy.

With p the power of the distance, a reduced distance is `Σ|a|ᵖ + Σ|b|ᵖ` minus a term for each column in which both rows
have an entry. This approximate distance takes time only for the shared columns. Where its rounding error could matter,
the two rows are merged, which gives the same bits as their dense copies.

The backends are `cpu` (numba), and two that need no compiler: `scipy_backend` on a CPU, and `torch_backend`.
"""
