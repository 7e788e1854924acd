"""Point clouds and features are processed as whole batches, with as many operations for 2 pairs as for 16."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import pdist

import torch_corrmetrics as cm
from tests.correspondence.recorder import OperationRecorder
from torch_corrmetrics import functional

POINT_COUNT = 48


def match_features(pair_count, counts):
    features = torch.randn(2, pair_count, POINT_COUNT, 8)
    features[0, :, 1] = features[0, :, 0] = features[1, :, 0]  # a tie in every pair
    return functional.nearest_map(*features, **counts)


def match_spectra(pair_count, counts):
    return functional.point_map(torch.randn(pair_count, 5, 5), *torch.randn(2, pair_count, POINT_COUNT, 8), **counts)


def evaluate_clouds(pair_count, counts):
    feat_a, feat_b = torch.randn(2, pair_count, POINT_COUNT, 8)
    evaluator = cm.CorrespondenceEvaluator.from_protocol("dpc")
    clouds = torch.randn(pair_count, POINT_COUNT, 3)
    return evaluator(feat_a=feat_a, feat_b=feat_b, shape_a=clouds, corr_a="identity", **counts)


def count_operations(run_batch, pair_count, is_padded, monkeypatch):
    """Count the operations, which include `item` and `nonzero`, and the other transfers to the host."""
    vertex_counts = [POINT_COUNT - index % 2 for index in range(pair_count)]
    counts = {"n_a": vertex_counts, "n_b": vertex_counts} if is_padded else {}
    torch.manual_seed(0)
    recorder = OperationRecorder()
    with monkeypatch.context() as patch, recorder:
        for name in ("tolist", "numpy", "cpu"):
            method = getattr(torch.Tensor, name)

            def count_transfer(*args, name=name, method=method, **kwargs):
                recorder.counts[name] += 1
                return method(*args, **kwargs)

            patch.setattr(torch.Tensor, name, count_transfer)
        run_batch(pair_count, counts)
    return recorder.counts


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("run_batch", [match_features, match_spectra, evaluate_clouds])
def test_operations_do_not_grow_with_the_batch_size(run_batch, is_padded, monkeypatch):
    count_operations(run_batch, 2, is_padded, monkeypatch)  # fills the caches of constants
    small_batch_counts = count_operations(run_batch, 2, is_padded, monkeypatch)
    assert small_batch_counts["baddbmm"] == 1
    assert count_operations(run_batch, 16, is_padded, monkeypatch) == small_batch_counts


@pytest.mark.parametrize("kind", ["gaussian", "sphere", "large sphere", "offset", "plane", "one point"])
def test_diameters_of_a_batch_of_clouds(kind, device):
    generator = np.random.default_rng(0)
    sizes = (1500, 1100, 2) if kind == "large sphere" else (700, 900, 2)
    clouds = [generator.normal(size=(size, 2 if kind == "plane" else 3)) for size in sizes]
    if "sphere" in kind:
        clouds = [cloud / np.linalg.norm(cloud, axis=1, keepdims=True) for cloud in clouds]
    if kind == "offset":
        clouds = [cloud + 1e9 for cloud in clouds]
    if kind == "one point":
        clouds[0][2:] = clouds[0][0]
    tensors = [torch.from_numpy(cloud).to(device) for cloud in clouds]
    actual = functional.euclidean_error([[1]] * 3, corr_a=[0], shape_a=tensors, average="none")
    expected = [np.linalg.norm(cloud[1] - cloud[0]) / pdist(cloud).max() for cloud in clouds]
    np.testing.assert_allclose(actual.cpu(), expected, rtol=1e-14)
