"""Which matrices pass for the distances between all points."""

import pytest
import torch

from torch_corrmetrics._metric.matrices import check_complete
from torch_corrmetrics.functional import geodesic_error


def make_distances(n, seed=0):
    points = torch.rand(n, 3, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return (points - points.unsqueeze(1)).norm(dim=2)


def make_knn_graph(matrix, k, fill_value=0.0):
    return matrix.where(matrix <= matrix.kthvalue(k + 1, keepdim=True).values, fill_value)


@pytest.mark.parametrize("n", [3, 17, 40, 333])
@pytest.mark.parametrize("take_triangle", [torch.triu, torch.tril])
def test_half_a_matrix_is_refused(n, take_triangle):
    on_a_line = (torch.arange(n) - torch.arange(n).unsqueeze(1)).abs()
    for matrix in (
        take_triangle(make_distances(n)),
        take_triangle(on_a_line),
        take_triangle(make_distances(n)).to_sparse(),
    ):
        with pytest.raises(ValueError, match=r"`d` .* half a matrix"):
            check_complete("d", matrix)
    with pytest.raises(ValueError, match="half a matrix"):
        check_complete("d", torch.stack([make_distances(n), take_triangle(make_distances(n))]))


@pytest.mark.parametrize(("n", "k"), [(12, 3), (60, 15), (60, 45), (700, 5)])
def test_a_neighbour_graph_is_refused(n, k):
    directed = make_knn_graph(make_distances(n), k)
    for matrix in (directed, directed.maximum(directed.T), directed.to_sparse(), directed.half()):
        with pytest.raises(ValueError, match="neighbour graph"):
            check_complete("d", matrix)


def test_inf_as_a_fill_value_is_refused():
    matrix = make_distances(200)
    with pytest.raises(ValueError, match=r"has inf .* neighbour graph"):
        check_complete("d", make_knn_graph(matrix, 10, torch.inf))
    with pytest.raises(ValueError, match="one triangle is inf"):
        check_complete("d", matrix.where(torch.ones(200, 200).triu() > 0, torch.inf))


@pytest.mark.parametrize("n", [1, 2, 5, 64, 300])
def test_true_distances_pass(n):
    matrix = make_distances(n)
    labels = torch.arange(n) % 3
    noise = 1 + 0.2 * torch.rand(n, n, generator=torch.Generator().manual_seed(1))
    mostly_one_point = (torch.arange(n) == n - 1).long() * (n - 1)
    for valid_matrix in (
        matrix * noise,
        (matrix * noise - 0.05).clamp(min=0),
        (4 * matrix).round().int(),
        matrix[labels % n][:, labels % n] * noise,
        matrix[mostly_one_point][:, mostly_one_point],
        matrix.where(labels == labels.unsqueeze(1), torch.inf),
        torch.zeros(n, n),
        matrix.to_sparse(),
    ):
        assert check_complete("d", valid_matrix) is None


def test_a_large_stack_has_a_diameter_per_matrix_and_is_fully_validated():
    points = torch.rand(40, 300, 2, generator=torch.Generator().manual_seed(0)).double()
    stack = torch.cdist(points, points)
    rolled = torch.arange(300).roll(1).expand(40, -1)
    expected = stack[:, torch.arange(300), rolled[0]].mean(1) / stack.amax((1, 2))
    torch.testing.assert_close(geodesic_error(rolled, dist_a=stack, corr_a="identity", average="none"), expected)
    for invalid_value in (-1, torch.nan):
        stack[-1, -1, 7] = invalid_value
        with pytest.raises(ValueError, match=r"at \[299, 7\]"):
            geodesic_error(rolled, dist_a=stack, corr_a="identity")
