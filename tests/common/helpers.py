import warnings
from contextlib import contextmanager
from functools import cache

import pytest
import torch

from tests.registry import all_cases

CASES = all_cases()
every_case = pytest.mark.parametrize("case", CASES, ids=str)


def get_leaves(result):
    """Return the tensors of a scalar, a dict or a curve."""
    if isinstance(result, dict):
        return list(result.values())
    return list(result) if isinstance(result, tuple) else [result]


def assert_same(actual, expected, tolerance=1e-9):
    assert type(actual) is type(expected), repr(actual)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_device=False)


def map_tensors(function, value):
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map_tensors(function, item) for item in value)
    return function(value) if isinstance(value, torch.Tensor) else value


def get_reference_score(case):
    """Return the score of all the rows in a single update. It is cached, so it must not be modified."""
    is_registered = any(case is registered for registered in CASES)
    return _get_cached_score(str(case)) if is_registered else _compute_score(case)


@cache
def _get_cached_score(name):
    (case,) = (case for case in CASES if str(case) == name)
    return _compute_score(case)


def _compute_score(case):
    metric = case.build()
    metric.update(**case.batch())
    return metric.compute()


def split_in_halves(case):
    """Return the row indices of the first and of the second half."""
    return range(len(case) // 2), range(len(case) // 2, len(case))


@contextmanager
def record_warnings():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught


@contextmanager
def allow_low_precision_matmul():
    """Allow torch to multiply float32 matrices in TF32 or bfloat16."""
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(precision)


@contextmanager
def use_deterministic_mode():
    """The mode of `Trainer(deterministic=True)`: some operations raise, and new memory is filled with NaN."""
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
