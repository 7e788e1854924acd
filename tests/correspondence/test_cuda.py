"""Device synchronization and memory, which only a GPU can test."""

import pytest
import torch

import torch_corrmetrics as cm
from tests.common.helpers import assert_same
from tests.correspondence.generated import make_random_pair
from torch_corrmetrics._distributed import process_groups

pytestmark = pytest.mark.cuda

METRICS = [
    cm.GeodesicError,
    cm.PartialGeodesicError,
    cm.SoftGeodesicError,
    cm.BijectivityError,
    cm.PCK,
    cm.PCKCurve,
    cm.PCKAUC,
    cm.OverlapPCKAUC,
    cm.OverlapIoU,
    cm.CoverageCount,
    cm.FunctionalMapResiduals,
    cm.CorrespondenceEvaluator,
]


def make_inputs(metric, size):
    pairs = [make_random_pair(seed, is_disconnected=True) for seed in range(size)]
    accepted_inputs = metric()._filter_kwargs(**pairs[0])
    names = [name for name, value in accepted_inputs.items() if value is not None and not name.startswith("shape")]
    return {name: torch.stack([pair[name] for pair in pairs]).squeeze(0) for name in names}


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("size", "omitted_name"), [(1, "soft_perm_ba"), (3, "feat_a")])
@pytest.mark.parametrize("has_index", [True, False])
def test_update_does_not_wait_for_the_device(metric, size, omitted_name, has_index, monkeypatch):
    monkeypatch.setattr(process_groups, "get_rank_and_world_size", lambda group: (0, 2))  # enables fingerprints
    inputs = make_inputs(metric, size) | ({"index": torch.arange(size)} if has_index else {})
    del inputs[omitted_name]
    on_gpu = {name: value.cuda() for name, value in inputs.items()}
    unchecked_metric = metric(validate_args=False).cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        unchecked_metric.update(**on_gpu)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(unchecked_metric.compute(), metric()(**inputs))


@pytest.mark.parametrize("metric", [cm.GeodesicError, cm.PCKAUC])
def test_a_matrix_on_the_host_stays_there(metric):
    dist_a = torch.rand(2000, 2000)
    p2p21 = torch.randperm(2000)
    on_gpu = metric().cuda()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    score = on_gpu(p2p21.cuda(), corr_a=torch.arange(2000), dist_a=dist_a)
    assert torch.cuda.max_memory_allocated() - before < dist_a.nbytes / 10
    assert score.is_cuda
    assert_same(score, metric()(p2p21, corr_a=torch.arange(2000), dist_a=dist_a))


def test_invalid_indices_raise_before_a_kernel_reads_them():
    metric = cm.GeodesicError().cuda()
    dist_a = torch.ones(2, 3, 3, device="cuda")
    with pytest.raises(ValueError, match="1-based"):
        metric.update([[1, 2, 3]] * 2, corr_a=[0, 1, 2], dist_a=dist_a)
    dist_a[1, 2, 0] = torch.nan
    with pytest.raises(ValueError, match=r"nan at \[2, 0\]"):
        metric.update([[0, 1, 2]] * 2, corr_a=[0, 1, 2], dist_a=dist_a)
