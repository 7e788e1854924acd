"""Gram matrices against NumPy in float64."""

import numpy as np
import pytest
import torch

from torch_corrmetrics._engine import memory
from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.products import compute_column_gram, compute_row_gram


def create_values(shape, dtype, device):
    values = 20 * torch.randn(shape, generator=torch.Generator().manual_seed(shape[1]))
    return (values > 0 if dtype == torch.bool else values.to(dtype)).to(device)


def assert_upper_triangle_close(actual, left, right):
    """Compare with `left @ right.T`, within the rounding error of two float64 sums of that length."""
    error_bound = (left.shape[1] + 1) * 2.0**-52 * (abs(left) @ abs(right).T)
    is_close = abs(actual.cpu().numpy() - left @ right.T) <= error_bound
    assert not np.triu(~is_close).any()


# The cases include an empty second input, several panels of the result, and several blocks of rows.
@pytest.mark.parametrize(
    ("row_count", "first_width", "second_width"), [(1, 1, 1), (7, 3, 0), (130, 255, 1), (50, 300, 290), (20_000, 40, 3)]
)
@pytest.mark.parametrize("dtypes", [(torch.float32, torch.float64), (torch.bool, torch.int64)])
def test_column_gram_equals_numpy(row_count, first_width, second_width, dtypes, device):
    first = create_values((row_count, first_width), dtypes[0], device)
    second = create_values((second_width, row_count), dtypes[1], device).T
    origin = create_values((1, first_width + second_width), torch.float64, device)[0]
    shifted = torch.cat([first.double(), second.double()], 1) - origin
    matrix = np.column_stack([shifted.cpu(), np.ones(row_count)])
    assert_upper_triangle_close(compute_column_gram(first, second, origin, ExecutionContext()), matrix.T, matrix.T)


@pytest.mark.parametrize(
    ("row_count", "height", "width"), [(1, 1, 1), (9, 4, 130), (600, 600, 17), (600, 270, 300), (40, 40, 20_000)]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_row_gram_equals_numpy(row_count, height, width, dtype, device, monkeypatch):
    monkeypatch.setitem(memory.SCRATCH_BYTES, device.type, 2**20)
    points = create_values((row_count, width), dtype, device)
    origin = create_values((1, width), torch.float64, device)[0] / 3
    matrix = (points.double() - origin).cpu().numpy()
    assert_upper_triangle_close(compute_row_gram(points, height, origin, ExecutionContext()), matrix[:height], matrix)
