"""The residuals of functional maps."""

import numpy as np
import pytest
import torch

from torch_corrmetrics.functional import functional_map_residuals


@pytest.mark.parametrize(("k_b", "k_a"), [(1, 1), (16, 16), (5, 41), (70, 33)])
def test_residuals_are_those_of_whole_products(k_b, k_a):
    generator = np.random.default_rng(0)
    shapes = {"fmap12": (60, k_b, k_a), "fmap21": (1, k_a, k_b), "evals_a": (60, k_a), "evals_b": (1, k_b)}
    inputs = {name: generator.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    fmap12, fmap21, evals_a, evals_b = (array.astype(float) for array in inputs.values())
    expected = {
        "orthogonality": fmap12.swapaxes(1, 2) @ fmap12 - np.eye(k_a),
        "bijectivity": fmap21 @ fmap12 - np.eye(k_a),
        "commutativity": fmap12 * evals_a[:, None] - evals_b[:, :, None] * fmap12,
    }
    for absent in ((), ("fmap21",), ("evals_a", "evals_b")):
        present_inputs = {name: value for name, value in inputs.items() if name not in absent}
        actual = functional_map_residuals(**present_inputs, average="none")
        assert len(actual) == 3 - bool(absent)
        for key, values in actual.items():
            np.testing.assert_allclose(values, np.square(expected[key]).sum((1, 2)), rtol=1e-10)


def test_a_shared_map_broadcasts_over_large_inverses():
    scales = np.arange(5.0)
    actual = functional_map_residuals(np.eye(200), fmap21=scales[:, None, None] * np.eye(200), average="none")
    assert actual["orthogonality"].tolist() == [0] * 5
    assert actual["bijectivity"].tolist() == (200 * (scales - 1) ** 2).tolist()


def test_a_perfect_map_leaves_no_rounding_of_the_identity():
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(45, 45)))[0]
    actual = functional_map_residuals(rotation, fmap21=rotation.T)
    assert max(actual.values()) < 1e-26


@pytest.mark.parametrize("name", ["fmap12", "fmap21", "evals_a", "evals_b"])
def test_nan_in_any_input_is_named(name):
    inputs = {"fmap12": np.eye(20), "fmap21": np.eye(20), "evals_a": np.ones(20), "evals_b": np.ones(20)}
    inputs[name][-1] = np.nan
    with pytest.raises(ValueError, match=f"`{name}` must be finite"):
        functional_map_residuals(**inputs)


def test_spare_eigenvalues_are_ignored():
    generator = np.random.default_rng(0)
    fmaps, evals_a, evals_b = (generator.normal(size=size) for size in ((2, 3, 4), (2, 9), (7,)))
    expected = functional_map_residuals(fmaps, evals_a=evals_a[:, :4], evals_b=evals_b[:3])
    assert functional_map_residuals(fmaps, evals_a=evals_a, evals_b=evals_b) == expected
    torch.testing.assert_close(functional_map_residuals(list(fmaps), evals_a=list(evals_a), evals_b=evals_b), expected)
    with pytest.raises(ValueError, match="`evals_b` has k_b = 2, but `fmap12` has k_b = 3"):
        functional_map_residuals(fmaps, evals_a=evals_a, evals_b=evals_b[:2])
