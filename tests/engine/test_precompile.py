"""After `compile_kernels`, ordinary jobs find every kernel that they need in the cache."""

import numpy as np
import pytest
import torch

import torch_corrmetrics as tcm
from benchmarks.data import make_curved_manifold
from benchmarks.meshes import make_torus
from torch_corrmetrics import functional as F
from torch_corrmetrics._engine.fallback import BackendUnavailableError
from torch_corrmetrics._engine.kernel_cache import set_compilation_allowed


def test_ordinary_jobs_compile_nothing_afterwards():
    directory = tcm.compile_kernels()
    assert any(directory.glob("*.nbc"))
    x_high, x_low = make_curved_manifold(1300, 21)
    labels = torch.arange(1300) % 7
    identity = np.arange(40 * 30)
    metrics = ["trustworthiness", "continuity", "lcmc", "stress", "shepard_correlation", "silhouette", "knn_accuracy"]
    with set_compilation_allowed(False):
        for dtype in (torch.float16, torch.float32, torch.float64):
            F.evaluate_embedding(x_high.to(dtype), x_low.to(dtype), metrics, labels=labels, backend="cpu")
        F.trustworthiness(x_high, x_high[:, :8], k=40, metric="cosine", backend="cpu")
        F.geodesic_error(np.roll(identity, 31), corr_a=identity, shape_a=make_torus(40, 30), backend="cpu")


def test_bad_arguments():
    with pytest.raises(ValueError, match="`widths`"):
        tcm.compile_kernels(widths=[0])
    if not torch.cuda.is_available():
        with pytest.raises(BackendUnavailableError, match="triton"):
            tcm.compile_kernels("cuda")
