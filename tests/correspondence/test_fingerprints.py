"""What tells pairs apart on several ranks without `index`."""

import pytest
import torch

import torch_corrmetrics as cm
from tests.correspondence.generated import collate_lists, collate_padded, make_random_pair
from torch_corrmetrics._distributed import process_groups
from torch_corrmetrics._distributed.padding import find_padding
from torch_corrmetrics._distributed.row_comparison import Shard

PAIRS = [make_random_pair(seed, (3 + seed % 3, 4), (4, 3 + seed % 2)) for seed in range(5)]


def find_padding_rows(fingerprints):
    """Return the padding of two ranks with three pairs each."""
    return find_padding([fingerprints], [Shard(0, range(3), [3], 3), Shard(1, range(3, 6), [3], 3)]).rows.tolist()


class AnyInputMetric(cm.CorrespondenceMetric):
    required_inputs = ("p2p21 | feat_a | soft_perm_ba | overlap_ab | fmap12",)

    def score_pair(self, pair):
        return 0


@pytest.fixture
def collect_fingerprints(monkeypatch, device):
    def collect(*batches):
        metric = AnyInputMetric().to(device)
        with monkeypatch.context() as patch:
            patch.setattr(process_groups, "get_rank_and_world_size", lambda group: (0, 2))
            for batch in batches:
                metric.update(**batch)
        return torch.cat(metric.fingerprint)

    return collect


def test_one_process_stores_no_fingerprint():
    metric = AnyInputMetric()
    metric.update(**PAIRS[0])
    assert metric.fingerprint == []


def test_fingerprints_do_not_depend_on_the_batch(collect_fingerprints):
    single_fingerprints = collect_fingerprints(*PAIRS)
    for collate in (collate_lists, collate_padded):
        torch.testing.assert_close(
            collect_fingerprints(collate(PAIRS[::-1])).flip(0), single_fingerprints, rtol=0, atol=1e-12
        )
    other_forms = {"shape_a": cm.Shape(*PAIRS[0]["shape_a"]), "soft_perm_ba": PAIRS[0]["soft_perm_ba"].to_sparse()}
    shared = collect_fingerprints(PAIRS[0] | other_forms | {"p2p21": PAIRS[0]["p2p21"].expand(2, -1)})
    torch.testing.assert_close(shared, single_fingerprints[[0, 0]], rtol=0, atol=1e-12)


@pytest.mark.parametrize("name", PAIRS[0])
def test_every_input_distinguishes_a_pair_from_a_duplicate(name, collect_fingerprints):
    """Two ranks hold the pairs 0, 1 and 2, then 3, 4 and a last one, which is padding only if it is pair 0."""
    pairs = [make_random_pair(0) | {name: make_random_pair(seed)[name]} for seed in range(6)]
    assert find_padding_rows(collect_fingerprints(*pairs)) == []
    assert find_padding_rows(collect_fingerprints(*pairs[:5], pairs[0])) == [5]


def test_a_copy_may_differ_by_a_networks_rounding(collect_fingerprints):
    features = [{name: pair[name] for name in ("feat_a", "feat_b")} for pair in PAIRS]
    rounded = {name: values.half() for name, values in features[0].items()}
    assert find_padding_rows(collect_fingerprints(*features, rounded)) == [5]
