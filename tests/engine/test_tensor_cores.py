"""The error bounds of `neighbors/tensor_cores.py` hold on inputs that are constructed to reach them."""

import numpy as np
import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
from triton.runtime import interpreter  # noqa: E402

from tests.engine.spaces import compute_expected_distances  # noqa: E402
from torch_corrmetrics._engine import triton_tiles  # noqa: E402
from torch_corrmetrics._engine.neighbors import tensor_cores  # noqa: E402
from torch_corrmetrics._engine.neighbors.triton import precisions  # noqa: E402
from torch_corrmetrics._engine.runtime import triton_runtime  # noqa: E402
from torch_corrmetrics._engine.space import Space  # noqa: E402
from torch_corrmetrics._engine.triton_tiles import compute_distance_tile, load_rows  # noqa: E402

# From a compute capability to the products per step and the extra bits. Blackwell accumulates like Hopper.
CARD_MODELS = {(8, 0): (8, 1), (9, 0): (16, 2), (10, 0): (16, 2)}
WIDTHS = [16, 50, 128, 200]
METHODS = ["split", "single"]
needs_interpreter = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton compiles for the GPU in this process")


def truncate_values(values, exponents):
    """Truncate to multiples of 2 ** exponents."""
    return np.ldexp(np.trunc(np.ldexp(values, -exponents)), exponents)


def get_exponents(values, min_exponent):
    return np.where(values == 0, -400, np.frexp(values)[1].clip(min=min_exponent + 1) - 1)


def simulate_dot(left, right, accumulator, block_size, extra_bits):
    """Apply the model in float64, which represents each of its steps exactly."""
    left = left.astype(float)
    right = right.astype(float)
    total = accumulator.astype(float)
    for axes in np.arange(len(right)).reshape(-1, block_size):
        terms = [total, *(np.outer(left[:, axis], right[axis]) for axis in axes)]
        exponents = [np.add.outer(get_exponents(left[:, axis], -14), get_exponents(right[axis], -14)) for axis in axes]
        max_exponents = np.max([get_exponents(total, -126), *exponents], axis=0)
        total = truncate_values(np.array(terms), max_exponents - 23 - extra_bits).sum(0)
        total = truncate_values(total, get_exponents(total, -126) - 23)
    return total.astype(np.float32)


def simulate_card(card, monkeypatch):
    def create_dot(self, left, right, accumulator, *_):
        result = simulate_dot(left.data, right.data, accumulator.data, *CARD_MODELS[card])
        return interpreter.TensorHandle(result, tl.float32)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", create_dot)
    monkeypatch.setattr(triton_runtime, "get_capability", lambda device: card)


def create_worst_points(width):
    """Return 64 rows. Most are 0, so that the center of the space is 0."""
    generator = torch.Generator().manual_seed(0)
    points = torch.zeros(64, width, dtype=torch.float64)
    chunk_starts = slice(None, None, 128 if width <= 128 else 64)
    for row, (block_size, extra_bits) in enumerate([(8, 1), (16, 2)]):
        # After a leading 1, every square is just below the quantum, and one per step just below a float32 ulp.
        points[row] = (0.998 * 2.0 ** (-23 - extra_bits)) ** 0.5
        points[row, 1::block_size] = (0.998 * 2.0**-23) ** 0.5
        points[row, chunk_starts] = 1
        points[row + 2] = points[row]
        points[row + 2, chunk_starts] = 1 + 2**-11 - 2**-22 - 2**-30  # the largest low part, which is itself rounded
    points[4:8] = -points[:4]
    points[8:16] = 1 + 2**-11 * torch.rand(8, width, generator=generator)  # all products have one sign and size
    points[16:24] = torch.randn(8, width, generator=generator).clamp(-1, 1) * 2.0 ** -torch.arange(0, 40, 5)[:, None]
    points[24:28] = 2.0 ** (-40 * torch.rand(4, width, generator=generator))  # subnormal parts beside large ones
    return points


@triton.jit
def _write_first_tile(operands, distances_ptr):
    indices = tl.arange(0, 64)
    distances = compute_distance_tile(operands, load_rows(operands, indices), indices)
    tl.store(distances_ptr + indices[:, None] * 64 + indices[None, :], distances)


def compute_first_tile(operands):
    distances = torch.empty(64, 64, device=operands.high.device)
    _write_first_tile[(1,)](operands, distances)
    return distances.double()


def measure_fraction_of_bound(method, width, device):
    """Return the largest ratio of a distance's error to the bound that the search uses."""
    points = create_worst_points(width)
    space = Space(points.to(device))
    if method == "split":
        operands, _, error_bound, *_ = precisions.use_float16_products(space)
    else:
        operands = triton_tiles.round_to_float16(space)
        model = tensor_cores.get_model(triton_runtime.get_capability(space.device))
        error_bound = tensor_cores.bound_single_product_error(model, operands.WIDTH.value, operands.row_norms)
    expected = (
        torch.from_numpy(compute_expected_distances(points)).to(device) * triton_tiles.get_float16_scale(space) ** 2
    )
    errors = (compute_first_tile(operands) - expected).abs()
    return float((errors / error_bound.select_rows(slice(64)).compute_error(expected)).max())


def measure_fixed_point_errors(width, device):
    """Return the mean and the standard deviation of the errors of distances within a cluster, in fixed-point units."""
    generator = torch.Generator().manual_seed(0)
    points = 1 + 0.2 * torch.randn(64, width, generator=generator, dtype=torch.float64)
    operands = triton_tiles.prepare_directions(points.to(device), triton_tiles.FIXED_POINT_PRODUCTS, 2040.0)
    expected = torch.from_numpy(compute_expected_distances(2040 * torch.nn.functional.normalize(points))).sqrt()
    errors = (compute_first_tile(operands).cpu().sqrt() - expected)[expected > 0]
    return float(errors.mean()), float(errors.std())


def check_fixed_point_errors(width, device):
    mean, deviation = measure_fixed_point_errors(width, device)
    assert abs(mean) < 2**-15  # 5e-8 of these distances
    assert deviation < 2**-13


@needs_interpreter
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("card", CARD_MODELS, ids=str)
def test_bound_holds_under_each_model(card, width, method, monkeypatch):
    simulate_card(card, monkeypatch)
    assert measure_fraction_of_bound(method, width, "cpu") <= 1


@needs_interpreter
@pytest.mark.parametrize(("method", "min_fraction"), [("split", 0.8), ("single", 0.4)])
@pytest.mark.parametrize("card", [(8, 0), (9, 0)], ids=str)
def test_inputs_approach_the_bound(card, method, min_fraction, monkeypatch):
    simulate_card(card, monkeypatch)
    assert measure_fraction_of_bound(method, 128, "cpu") > min_fraction


@needs_interpreter
@pytest.mark.parametrize("card", [(8, 0), (9, 0)], ids=str)
def test_fixed_point_products_are_unbiased_under_each_model(card, monkeypatch):
    simulate_card(card, monkeypatch)
    check_fixed_point_errors(256, "cpu")


@pytest.mark.cuda
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("width", WIDTHS)
def test_bound_holds_on_this_card(width, method):
    assert measure_fraction_of_bound(method, width, "cuda") <= 1


@pytest.mark.cuda
@pytest.mark.parametrize("width", [128, 768])
def test_fixed_point_products_are_unbiased_on_this_card(width):
    check_fixed_point_errors(width, "cuda")
