"""Bellman-Ford in torch, with the sources along the contiguous axis."""

import torch
from torch import Tensor

from torch_corrmetrics._engine import memory
from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.paths.graph import DeviceGraph, Graph


def compute_shortest_paths(graph: Graph, sources: Tensor, context: ExecutionContext) -> Tensor:
    """See `paths.compute_shortest_paths`."""
    device_graph = graph.to_device_graph(sources.device)
    sorted_sources, row_indices = device_graph.locality_rank[sources].sort()
    rows = torch.empty(len(sources), graph.n, dtype=torch.float64, device=sources.device)
    block_size = memory.get_scratch_bytes(sources.device) // (8 * (len(device_graph.neighbor) + 3 * graph.n))
    for block in context.iterate_blocks(slice(0, len(sources)), block_size, "shortest paths"):
        distances = _relax_until_stable(device_graph, sorted_sources[block])
        rows[row_indices[block]] = distances[device_graph.locality_rank].T
    return rows


def _relax_until_stable(graph: DeviceGraph, sources: Tensor) -> Tensor:
    """Return `[n, len(sources)]` distances. Each round relaxes only the edges of the nodes that have just changed."""
    tails = torch.repeat_interleave(graph.start.diff())
    heads = graph.neighbor.long()
    distances = graph.length.new_full((len(graph.locality_rank), len(sources)), torch.inf)
    distances.scatter_(0, sources[None], 0.0)
    has_changed = (distances == 0).any(dim=1)
    while len(edges := has_changed[tails].nonzero()[:, 0]):
        reached_nodes, node_indices = heads[edges].unique(return_inverse=True)
        candidates = distances[tails[edges]].add_(graph.length[edges, None])
        old_distances = distances[reached_nodes]
        new_distances = old_distances.scatter_reduce(0, node_indices[:, None].expand_as(candidates), candidates, "amin")
        distances[reached_nodes] = new_distances
        has_changed.zero_()
        has_changed[reached_nodes] = (new_distances < old_distances).any(dim=1)
    return distances
