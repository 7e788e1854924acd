"""The distance sums over the rows of soft maps, computed without an `[n_b, n_a]` intermediate.

Both operations pair row `rows_b[p, i]` of pair p's soft map with row `rows_a[p, i]` of its distances, and return
float64 `[3, pairs, m]` on the device of `rows_b`:

0. the sum of weight times distance over the finite distances;
1. the sum of the weights;
2. the sum of the weights at infinite distances.

`rows_a` and `rows_b` are int64 `[pairs, m]` without negative entries. The other tensors have a leading axis of length
`pairs`, or 1 if all pairs share them, and any real dtype and strides. `distances` may be on another device.
"""

from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.dispatch import KernelEstimate, check_close, dispatch
from torch_corrmetrics._engine.soft_maps import torch_backend

VERIFIED_ROW_COUNT = 16
VERIFICATION_TOLERANCE = 1e-4  # of a single row; the rounding errors of many rows average out
# The GPU kernel's fixed-point products give each weight a random relative error of about 5e-8 / tau.
MIN_FIXED_POINT_TAU = 0.05
MIN_FIXED_POINT_ROW_COUNT = 1024


def sum_matrix_rows(
    matrices: Tensor, rows_b: Tensor, distances: Tensor, rows_a: Tensor, context: ExecutionContext
) -> Tensor:
    """Return the sums for explicit soft maps. A negative weight counts as 0.

    Args:
        matrices: `[pairs or 1, n_b, n_a]` weights.
        rows_b: the rows of `matrices`.
        distances: `[pairs or 1, r, n_a]`, non-negative and possibly inf.
        rows_a: the rows of `distances`.
        context: how to run. Its communicator is not used.
    """
    weight_count = rows_b.numel() * matrices.shape[2]
    estimates = []
    if _is_kernel_ready(matrices) and _is_kernel_ready(distances):
        variant = ("matrix", matrices.dtype, distances.dtype)
        estimates.append(KernelEstimate("cpu", 3e-5 + 4e-10 * weight_count, compile_seconds=1.5, variant=variant))
    if distances.is_cuda:
        triton_variant = ("matrix", _describe_layout(matrices), _describe_layout(distances))
        estimates.append(KernelEstimate("triton", 1e-4 + 4e-12 * weight_count, 0.5, triton_variant))

    def sum_rows(module: ModuleType, rows: slice) -> Tensor:
        return module.sum_matrix_rows(matrices, rows_b[:, rows], distances, rows_a[:, rows], context)

    baseline_seconds = 1e-4 + (1.5e-9 if rows_b.is_cpu else 2e-11) * weight_count
    return _dispatch_sums(sum_rows, rows_b, estimates, baseline_seconds, context)


def sum_feature_rows(
    feat_a: Tensor,
    feat_b: Tensor,
    rows_b: Tensor,
    distances: Tensor,
    rows_a: Tensor,
    context: ExecutionContext,
    *,
    tau: float,
    scale: Tensor | None,
    averaged_row_count: int,
) -> Tensor:
    """Return the sums for the soft maps `softmax(cosine(feat_b, feat_a) / tau)` along A, whose rows sum to 1.

    A pair's score is the mean of sum 0 over its rows, divided by `scale`. It is within `1e-6 · max(score, 1)` of its
    value in float64. A feature whose norm is 0 or not finite gives NaN.

    Args:
        feat_a: `[pairs or 1, n_a, c]`.
        feat_b: `[pairs or 1, n_b, c]`.
        rows_b: the rows of `feat_b`.
        distances: `[pairs or 1, r, n_a]`, non-negative and possibly inf.
        rows_a: the rows of `distances`.
        context: how to run. Its communicator is not used.
        tau: the temperature.
        scale: float64 `[pairs or 1, 1]`; None stands for 1.
        averaged_row_count: the number of rows in a pair's score. It exceeds m if the caller passes them in blocks.
    """
    _, n_a, width = feat_a.shape
    weight_count = rows_b.numel() * n_a
    estimates = []
    if _is_kernel_ready(distances):
        run_seconds = 8e-5 + (1e-9 + 1.5e-11 * width) * weight_count
        variant = ("features", feat_a.dtype, distances.dtype)
        estimates.append(KernelEstimate("cpu", run_seconds, compile_seconds=7.0, variant=variant))
    if distances.is_cuda:
        is_fixed_point = allows_fixed_point(tau, scale, averaged_row_count)
        run_seconds = 2e-4 + (4e-12 + (2e-14 if is_fixed_point else 6e-14) * width) * weight_count
        triton_variant = ("features", width, is_fixed_point, feat_a.dtype, feat_b.dtype, _describe_layout(distances))
        estimates.append(KernelEstimate("triton", run_seconds, 2.0, triton_variant))

    def sum_rows(module: ModuleType, rows: slice) -> Tensor:
        sums = module.sum_feature_rows(
            feat_a,
            feat_b,
            rows_b[:, rows],
            distances,
            rows_a[:, rows],
            context,
            tau=tau,
            scale=scale,
            averaged_row_count=averaged_row_count,
        )
        return sums / sums[1]  # a backend may omit the denominator of the softmax

    weight_seconds = 3.5e-9 + 2.8e-11 * width if rows_b.is_cpu else 4e-11 + 5e-14 * width
    return _dispatch_sums(sum_rows, rows_b, estimates, 3e-4 + weight_seconds * weight_count, context)


def allows_fixed_point(tau: float, scale: Tensor | None, averaged_row_count: int) -> bool:
    """Return whether the GPU kernel's fast products keep a score within 1e-6. Otherwise it uses float64."""
    return scale is not None and tau >= MIN_FIXED_POINT_TAU and averaged_row_count >= MIN_FIXED_POINT_ROW_COUNT


def _dispatch_sums(
    sum_rows: Callable[[ModuleType, slice], Tensor],
    rows_b: Tensor,
    estimates: list[KernelEstimate],
    baseline_seconds: float,
    context: ExecutionContext,
) -> Tensor:
    """Run `sum_rows`, which takes a backend module and a slice of the m rows, on all rows."""
    if not rows_b.numel():
        return rows_b.new_zeros(3, *rows_b.shape, dtype=torch.float64)

    def verify_result(module: ModuleType, sums: Tensor) -> None:
        rows = slice(None, None, max(rows_b.shape[1] // VERIFIED_ROW_COUNT, 1))
        actual = sums[:, :, rows]
        expected = sum_rows(torch_backend, rows)
        check_close(actual[0], expected[0], VERIFICATION_TOLERANCE)
        check_close(actual[1:], expected[1:], VERIFICATION_TOLERANCE)

    return dispatch(
        __name__,
        lambda module: sum_rows(module, slice(None)),
        backend=context.backend,
        device=rows_b.device,
        estimates=estimates,
        baseline_seconds=baseline_seconds,
        verify_result=verify_result,
    )


def _describe_layout(stack: Tensor) -> tuple[torch.dtype, bool]:
    """Return the properties of `stack` that select the code of a GPU kernel."""
    return stack.dtype, stack.stride(2) == 1


def _is_kernel_ready(stack: Tensor) -> bool:
    """Return whether the CPU kernels can read `stack` without a copy."""
    return stack.is_cpu and stack.dtype in (torch.float32, torch.float64) and stack.is_contiguous()
