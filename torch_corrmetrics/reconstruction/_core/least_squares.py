"""Fitting the weights of a linear decoder."""

import torch
from torch import Tensor

from torch_corrmetrics._engine.memory import check_fits
from torch_corrmetrics.reconstruction._core.points import CenteredPoints, is_safe_magnitude

MAX_CONDITION_NUMBER = 1e7  # normal equations below this keep about 8 digits


def solve_least_squares(features: CenteredPoints, outputs: Tensor) -> Tensor:
    """Return the `[t, d]` weights that best give the centred `[t, m]` outputs, of least norm on standardised features.

    The normal equations are several times faster than a QR factorisation, so they are used if they are well
    conditioned. `torch.linalg.lstsq` cannot be the fallback, because on CUDA it assumes full rank.
    """
    inputs = features.fitted
    width, row_count = inputs.shape
    description = f"Fitting a decoder to {row_count:,} rows of {width:,} features"
    check_fits(32 * min(width, row_count) ** 2, inputs.device, description)
    gram = inputs @ inputs.T if width < row_count else None
    norms = features.compute_axis_norms(None if gram is None else gram.diagonal())
    is_constant = norms == 0
    scales = norms.reciprocal().masked_fill_(is_constant, 0)
    if gram is not None and all(is_safe_magnitude(norm) for norm in norms.tolist() if norm):
        gram.mul_(scales).mul_(scales[:, None])
        gram.diagonal().add_(is_constant)
        if (inverse := _try_invert(gram)) is not None:
            return (outputs @ inputs.T * scales) @ inverse * scales

    inputs = inputs * scales[:, None]
    inputs -= inputs.mean(1, keepdim=True)  # far from the origin, the first centring's error would add one to the rank
    if gram is None:
        # With more features than rows, solve for one coefficient per row. The constant term restores full rank.
        row_gram = (inputs.T @ inputs).mul_(row_count / width).add_(1 / row_count)
        if (inverse := _try_invert(row_gram)) is not None:
            return (outputs @ inverse) @ inputs.T * (scales * (row_count / width))

    triangle = torch.linalg.qr(torch.cat((inputs, outputs)).T, mode="r").R[:width]
    inverse = torch.linalg.pinv(triangle[:, :width], rtol=max(width, row_count) * torch.finfo(inputs.dtype).eps)
    return (inverse @ triangle[:, width:]).T * scales


def _try_invert(gram: Tensor) -> Tensor | None:
    """Return the inverse of a positive definite matrix, or None if it is singular or ill-conditioned."""
    factor, error_code = torch.linalg.cholesky_ex(gram)
    if error_code:
        return None
    inverse = torch.cholesky_inverse(factor)
    # For a symmetric matrix the 1-norm bounds the largest eigenvalue, and the largest diagonal entry approximates it.
    condition_number = gram.abs().sum(0).max() * inverse.diagonal().max()
    return inverse if condition_number < MAX_CONDITION_NUMBER else None
