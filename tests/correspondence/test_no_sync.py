"""An unchecked `update` on the meta device, where a synchronization fails, as does a tensor left on the host."""

import pytest
import torch

import torch_corrmetrics as cm
from tests.common.helpers import map_tensors
from tests.correspondence.generated import collate_lists, collate_padded, collate_stacks, make_random_pair
from torch_corrmetrics._distributed import process_groups

EQUAL_SIZE_PAIRS = [make_random_pair(seed) for seed in range(2)]
MIXED_SIZE_PAIRS = [make_random_pair(seed, (3 + seed, 4), (4, 5 - seed)) for seed in range(2)]
MATRIX_METRICS = [
    cm.GeodesicError(symmetry="pair", normalize="given"),
    cm.PartialGeodesicError(symmetry="point", missing="ignore"),
    *(
        metric_class()
        for metric_class in (
            cm.SoftGeodesicError,
            cm.BijectivityError,
            cm.PCK,
            cm.PCKCurve,
            cm.PCKAUC,
            cm.OverlapPCKAUC,
        )
    ),
    *(metric_class() for metric_class in (cm.OverlapIoU, cm.CoverageCount, cm.FunctionalMapResiduals)),
]


@pytest.mark.parametrize("omitted_names", [(), ("soft_perm_ba", "mask_b")])
@pytest.mark.parametrize(
    "batch",
    [
        EQUAL_SIZE_PAIRS[0],
        collate_stacks(EQUAL_SIZE_PAIRS),
        collate_lists(MIXED_SIZE_PAIRS),
        collate_padded(MIXED_SIZE_PAIRS),
    ],
    ids=range(4),
)
def test_update_reads_no_value_on_the_host(batch, omitted_names, monkeypatch):
    monkeypatch.setattr(process_groups, "get_rank_and_world_size", lambda group: (0, 2))  # enables fingerprints
    inputs = {
        name: values if name.startswith("n_") else map_tensors(lambda tensor: tensor.to("meta"), values)
        for name, values in batch.items()
        if name not in ("shape_a", "shape_b", *omitted_names)
    }
    evaluator = cm.CorrespondenceEvaluator(MATRIX_METRICS, validate_args=False).to("meta")
    with torch.device("meta"):
        evaluator.update(**inputs)
    stored = [parts for name, parts in evaluator.metric_state.items() if name != "index"]
    assert [[part.device.type for part in parts] for parts in stored] == [["meta"]] * 14
