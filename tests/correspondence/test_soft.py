"""The soft error's inputs. Its kernels are tested in `tests/engine/test_soft_maps.py`."""

import numpy as np
import pytest
import torch
from scipy.sparse import csr_array

from tests.common.helpers import allow_low_precision_matmul
from tests.correspondence import reference
from tests.correspondence.generated import collate_padded, collate_stacks, make_random_pair
from torch_corrmetrics.correspondence import soft
from torch_corrmetrics.functional import geodesic_error, soft_geodesic_error
from torch_corrmetrics.geometry.surface import EdgeSurface

TRUTH_AND_GEOMETRY = ("dist_a", "shape_a", "corr_a", "corr_b")


def select_inputs(pair):
    return {name: pair[name] for name in TRUTH_AND_GEOMETRY}


@pytest.mark.parametrize("missing", ["penalize", "ignore"])
@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_one_hot_matrix_scores_like_its_map(missing, device):
    pair = make_random_pair(0, has_missing=False, is_disconnected=True)
    dense = torch.eye(24, device=device)[pair["p2p21"]]
    expected = geodesic_error(pair["p2p21"], missing=missing, **select_inputs(pair)).item()
    for matrix in (dense, dense.bool(), dense.to_sparse(), dense.to_sparse_csr(), csr_array(dense.cpu().numpy())):
        for dist_a in (pair["dist_a"], None):
            score = soft_geodesic_error(matrix, missing=missing, **select_inputs(pair) | {"dist_a": dist_a})
            assert score.item() == pytest.approx(expected, rel=1e-12)


def test_a_padded_sparse_batch():
    batch = collate_padded([make_random_pair(0, (3, 4)), make_random_pair(1, (4, 4), (3, 3))])
    inputs = select_inputs(batch) | {"n_a": batch["n_a"], "n_b": batch["n_b"], "average": "none"}
    expected = soft_geodesic_error(batch["soft_perm_ba"], **inputs)
    torch.testing.assert_close(soft_geodesic_error(batch["soft_perm_ba"].to_sparse(), **inputs), expected)


def test_a_matrix_takes_precedence_over_features():
    pair = make_random_pair(0)
    both = soft_geodesic_error(
        pair["soft_perm_ba"], feat_a=pair["feat_a"], feat_b=pair["feat_b"], **select_inputs(pair)
    )
    assert both == soft_geodesic_error(pair["soft_perm_ba"], **select_inputs(pair))


@pytest.mark.parametrize("tau", [1e-5, 0.004, 0.07, 50])
def test_features_are_exact_with_tf32_on(tau, device):
    pair = make_random_pair(2, (8, 8), (8, 8))
    features = {name: (pair[name].repeat(1, 16) + 3).float() for name in ("feat_a", "feat_b")}
    total, count = reference.soft_geodesic_error(reference.convert_to_numpy(pair | features), tau=tau)
    with allow_low_precision_matmul():
        score = soft_geodesic_error(
            **{name: x.to(device) for name, x in features.items()}, tau=tau, **select_inputs(pair)
        )
    assert score.item() == pytest.approx(total / count, abs=1e-9)


def test_only_used_rows_must_sum_to_one():
    inputs = {"dist_a": [[0, 1], [1, 0]], "normalize": None}
    assert soft_geodesic_error([[0.5, 0.51], [0, 0]], corr_a=[0, -1], **inputs).item() == pytest.approx(0.51)
    with pytest.raises(ValueError, match=r"`soft_perm_ba`.*row 1 sums to 0\.97"):
        soft_geodesic_error([[0.5, 0.5], [0.5, 0.47]], corr_a=[0, 1], **inputs)
    with pytest.raises(ValueError, match=r"`soft_perm_ba`.*-0\.5"):
        soft_geodesic_error([[1, 0], [1.5, -0.5]], corr_a=[0, -1], **inputs)


@pytest.mark.parametrize(("value", "message"), [(0, " has norm 0"), (np.nan, ".*nan"), (np.inf, ".*inf")])
def test_features_with_an_invalid_norm(value, message):
    with pytest.raises(ValueError, match=f"`feat_b`{message}"):
        soft_geodesic_error(feat_a=[[1.0], [2.0]], feat_b=[[1.0], [value]], corr_a=[0, 1], dist_a=[[0, 1], [1, 0]])


@pytest.mark.parametrize("missing", ["penalize", "ignore"])
def test_the_kernel_agrees_with_torch(missing):
    pairs = [make_random_pair(seed, (6, 7), is_disconnected=True) for seed in range(3)]
    for batch in (pairs[0], collate_stacks(pairs), collate_stacks(pairs) | {"dist_a": pairs[0]["dist_a"]}):
        for change in ({}, {"dist_a": None}):
            inputs = select_inputs(batch) | change | {"missing": missing, "average": "none"}
            scores = [
                soft_geodesic_error(batch["soft_perm_ba"], backend=backend, **inputs) for backend in ("cpu", "torch")
            ]
            torch.testing.assert_close(*scores, rtol=1e-12, atol=0)


@pytest.mark.parametrize("backend", ["torch", "cpu"])
def test_geodesics_are_solved_in_blocks(backend, monkeypatch):
    pair = make_random_pair(0, (6, 7), is_disconnected=True)
    inputs = select_inputs(pair) | {"feat_a": pair["feat_a"], "feat_b": pair["feat_b"], "backend": backend}
    expected = soft_geodesic_error(**inputs)
    row_counts = []
    compute_rows = EdgeSurface.rows
    monkeypatch.setattr(soft, "get_scratch_bytes", lambda device: 5 * 16 * len(pair["dist_a"]))
    monkeypatch.setattr(EdgeSurface, "rows", lambda self, ids: row_counts.append(len(ids)) or compute_rows(self, ids))
    torch.testing.assert_close(soft_geodesic_error(**inputs | {"dist_a": None}), expected, rtol=1e-10, atol=0)
    assert max(row_counts) == 5


@pytest.mark.parametrize("backend", ["torch", "cpu"])
def test_weights_that_are_negative_by_rounding_count_as_zero(backend):
    weights = np.full((20, 20), -9e-7)
    weights[:, 0] = 1
    inputs = {"corr_a": [0] * 20, "dist_a": 1 - np.eye(20), "backend": backend}
    for matrix in (weights, csr_array(weights)):
        assert soft_geodesic_error(matrix, **inputs) == 0
        with pytest.raises(ValueError, match=r"`soft_perm_ba` must hold probabilities, but holds -1\.8e-06"):
            soft_geodesic_error(2 * matrix, **inputs)


@pytest.mark.parametrize("magnitude", [1e-30, 1e30])
def test_features_whose_squares_leave_float32_are_accepted(magnitude):
    pair = make_random_pair(0)
    features = {name: (magnitude * pair[name]).float() for name in ("feat_a", "feat_b")}
    expected = soft_geodesic_error(feat_a=pair["feat_a"], feat_b=pair["feat_b"], **select_inputs(pair))
    assert soft_geodesic_error(**features, **select_inputs(pair)).item() == pytest.approx(expected.item(), abs=1e-6)
