"""Grouping low-dimensional points into bounding boxes, so that a search can skip or count a whole box at once."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_corrmetrics._engine.space import Space

MAX_WIDTH = 4
FANOUT = 4


class Boxes(NamedTuple):
    """The references in k-d tree order, in boxes of equal size. The last coordinate of a point is its index.

    Duplicates are ordered by index, so a box of duplicates is entirely on one side of most ties.
    """

    points: Tensor  # [boxes, width + 1, box_size] float64; the last box is padded with inf
    low: Tensor  # [boxes, width + 1]
    high: Tensor


def supports_space(space: Space) -> bool:
    """Return whether bounding boxes suit `space`: it has few dimensions, and its distances are not rounded."""
    return space.width <= MAX_WIDTH and not space.noise_bits


def pack_boxes(space: Space, box_size: int) -> Boxes:
    """Split the references recursively along their widest coordinate, into boxes of `box_size` points."""
    n = space.n
    indices = torch.arange(n, dtype=torch.float64, device=space.device)
    points = torch.cat([space.points[:n].double(), indices[:, None]], 1)
    node_size = box_size
    while node_size < n:
        node_size *= FANOUT
    while node_size > box_size:
        nodes = _group_points(points, min(node_size, n))
        low, high = nodes[:, :-1].aminmax(dim=2)
        widest_axes = (high - low).argmax(1)
        coordinates = nodes.take_along_dim(widest_axes[:, None, None], dim=1)[:, 0]
        coordinates.view(-1)[n:] = torch.inf  # the padding sorts last
        node_starts = torch.arange(0, coordinates.numel(), coordinates.shape[1], device=space.device)
        order = coordinates.argsort(dim=1, stable=True).add_(node_starts[:, None])
        points = points.index_select(0, order.view(-1)[:n])
        node_size //= FANOUT
    box_points = _group_points(points, box_size)
    low, high = box_points.aminmax(dim=2)
    last_box_size = n - (len(box_points) - 1) * box_size
    box_points[-1, :, last_box_size:] = torch.inf
    return Boxes(box_points, low, high)


def _group_points(points: Tensor, group_size: int) -> Tensor:
    """Return `[groups, coordinates, group_size]`. Copies of the last point fill the last group."""
    padding = points[-1:].expand(-len(points) % group_size, -1)
    return torch.cat([points, padding]).unflatten(0, (-1, group_size)).transpose(1, 2).contiguous()
