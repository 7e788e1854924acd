"""Maps from features and from functional maps."""

import numpy as np
import pytest
import torch
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from tests.correspondence.generated import collate_padded, make_random_pair
from tests.correspondence.recorder import OperationRecorder
from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.neighbors import search_neighbors
from torch_corrmetrics._engine.space import Space
from torch_corrmetrics.functional import nearest_map, point_map


@pytest.mark.parametrize("offset", [0, 1e6])
def test_nearest_map_breaks_ties_by_index(offset, device):
    generator = np.random.default_rng(0)
    feat_a, feat_b = (generator.integers(3, size=(n, 4)) + offset for n in (150, 90))
    actual = nearest_map(torch.tensor(feat_a, device=device).float(), feat_b)
    assert actual.device == device
    assert actual.tolist() == cdist(feat_b, feat_a).argmin(1).tolist()


def test_nearest_map_of_batches():
    pairs = [make_random_pair(0, (3, 4)), make_random_pair(1, (4, 4), (3, 3))]
    single_maps = [nearest_map(pair["feat_a"], pair["feat_b"]).tolist() for pair in pairs]
    map_list = nearest_map([pair["feat_a"] for pair in pairs], [pair["feat_b"] for pair in pairs])
    assert [item.tolist() for item in map_list] == single_maps
    batch = collate_padded(pairs)
    padded = nearest_map(**{name: batch[name] for name in ("feat_a", "feat_b", "n_a", "n_b")})
    assert padded.tolist() == [item + [-1] * (17 - len(item)) for item in single_maps]
    with pytest.raises(ValueError, match="`feat_a` must be finite"):
        nearest_map(batch["feat_a"], batch["feat_b"])
    with pytest.raises(ValueError, match="`feat_a` has c = 2, but `feat_b` has c = 1"):
        nearest_map([[0, 1]], [[0]])


def test_nearest_map_by_cosine(device):
    generator = np.random.default_rng(0)
    feat_a, feat_b = (generator.normal(size=(n, 6)) * generator.uniform(0.1, 9, (n, 1)) for n in (150, 90))
    actual = nearest_map(torch.tensor(feat_a, device=device), feat_b, metric="cosine")
    assert actual.tolist() == cdist(feat_b, feat_a, "cosine").argmin(1).tolist() != nearest_map(feat_a, feat_b).tolist()
    with pytest.raises(ValueError, match=r"`metric`.*'dot'"):
        nearest_map(feat_a, feat_b, metric="dot")


def test_point_map(device):
    generator = np.random.default_rng(0)
    fmaps, evecs_a, evecs_b = (generator.normal(size=size) for size in ((2, 4, 6), (50, 9), (30, 8)))
    expected = [cdist(evecs_b[:, :4], evecs_a[:, :6] @ fmap12.T).argmin(1).tolist() for fmap12 in fmaps]
    actual = point_map(torch.tensor(fmaps[0], device=device), evecs_a, evecs_b)
    assert (actual.tolist(), actual.device) == (expected[0], device)
    assert point_map(fmaps, evecs_a, evecs_b).tolist() == expected
    assert [item.tolist() for item in point_map(list(fmaps), evecs_a, [evecs_b, evecs_b[:7]])] == [
        expected[0],
        expected[1][:7],
    ]
    with pytest.raises(ValueError, match="`evecs_a` has k_a = 5, but `fmap12` has k_a = 6"):
        point_map(fmaps[0], evecs_a[:, :5], evecs_b)


def test_point_map_by_the_adjoint(device):
    generator = np.random.default_rng(0)
    fmap12, evecs_a, evecs_b = (generator.normal(size=size) for size in ((4, 6), (50, 9), (30, 8)))
    actual = point_map(torch.tensor(fmap12, device=device), evecs_a, evecs_b, adjoint=True)
    assert actual.tolist() == cdist(evecs_b[:, :4] @ fmap12, evecs_a[:, :6]).argmin(1).tolist()


def test_point_maps_of_differing_sizes():
    generator = np.random.default_rng(0)
    fmaps = [generator.normal(size=size) for size in ((4, 6), (3, 3))]
    evecs_a = [generator.normal(size=size) for size in ((50, 9), (20, 3))]
    evecs_b = [generator.normal(size=size) for size in ((30, 4), (41, 8))]
    for adjoint in (False, True):
        expected = [point_map(*pair, adjoint=adjoint).tolist() for pair in zip(fmaps, evecs_a, evecs_b, strict=True)]
        assert [p2p21.tolist() for p2p21 in point_map(fmaps, evecs_a, evecs_b, adjoint=adjoint)] == expected


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("scale", [1e-200, 1e-30, 1, 1e30, 1e200])
@pytest.mark.parametrize("separation", [0, 1e-3, 1e-9, 1e-15])
def test_a_batch_resolves_near_ties_as_the_search_does(separation, scale, metric, device):
    generator = np.random.default_rng(0)
    twins = generator.normal(size=(3, 40, 1, 9)) + 5 + separation * generator.normal(size=(3, 40, 2, 9))
    feat_a = torch.from_numpy(scale * twins.reshape(3, 80, 9))
    feat_b = torch.from_numpy(scale * (generator.normal(size=(3, 100, 9)) + 5))
    feat_a[1, 7] = feat_b[1, 2] = feat_b[2, 5] = 0
    n_a = [80, 51, 80]
    n_b = [100, 100, 60]
    actual = nearest_map(feat_a.to(device), feat_b.to(device), metric=metric, n_a=n_a, n_b=n_b)
    for pair_index in range(3):
        points = torch.cat([feat_a[pair_index, : n_a[pair_index]], feat_b[pair_index, : n_b[pair_index]]])
        space = Space(points, metric, reference_count=n_a[pair_index])
        queries = slice(n_a[pair_index], len(points))
        neighbors, _ = search_neighbors(space, queries, 1, None, ExecutionContext("torch"))
        assert actual[pair_index].tolist() == neighbors[:, 0].tolist() + [-1] * (100 - n_b[pair_index])


def test_collapsed_features_map_to_the_first_vertex(device):
    features = torch.ones(2, 60, 5, device=device)
    assert nearest_map(features, features, n_b=[60, 2]).tolist() == [[0] * 60, [0, 0] + [-1] * 58]


def test_a_large_pair_never_becomes_a_whole_matrix():
    generator = np.random.default_rng(0)
    feat_a, feat_b = (generator.normal(size=(n, 3)) for n in (3000, 4000))
    with OperationRecorder() as recorder:
        actual = nearest_map(feat_a, feat_b, backend="torch")
    assert actual.tolist() == KDTree(feat_a).query(feat_b)[1].tolist()
    assert 4000 <= recorder.max_element_count < 3000 * 4000 / 2
