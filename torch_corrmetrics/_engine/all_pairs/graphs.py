"""The graph that connects each row of a space to its nearest neighbors."""

from dataclasses import replace

import torch
from torch import Tensor

from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.memory import check_fits, get_scratch_bytes
from torch_corrmetrics._engine.neighbors import compute_pair_distances, search_neighbors
from torch_corrmetrics._engine.paths import Graph
from torch_corrmetrics._engine.space import Space

_BYTES_PER_EDGE = 160  # the peak while a graph is built


def build_neighbor_graph(space: Space, neighbors: Tensor, should_connect: bool, context: ExecutionContext) -> Graph:
    """Return the graph of the `[n, k]` neighbors. Every process must call this.

    With `should_connect`, each pair of components also gets an edge between its two closest rows.
    """
    rows = torch.arange(space.n, device=space.device)
    edges = torch.stack([rows[:, None].expand_as(neighbors), neighbors], 2).flatten(0, 1)
    graph = _build_graph(space, edges, context)
    if not should_connect or not graph.component.any():
        return graph
    components = torch.from_numpy(graph.component).to(space.device, torch.int64)
    return _build_graph(space, torch.cat([edges, _find_connecting_edges(space, components, context)]), context)


def _build_graph(space: Space, edges: Tensor, context: ExecutionContext) -> Graph:
    distances = space.convert_to_unscaled_(
        compute_pair_distances(space, edges[:, 0].contiguous(), edges[:, 1:], context)
    )
    return Graph.from_edges(space.n, edges[:, 0], edges[:, 1], distances)


def _find_connecting_edges(space: Space, components: Tensor, context: ExecutionContext) -> Tensor:
    """Return `[m, 2]`: the two closest rows of each pair of components."""
    sizes, size_order = components.bincount().sort(descending=True, stable=True)
    component_count = len(sizes)
    description = f"Linking {component_count:,} components"
    advice = 'Raise `k`, or set disconnected="ignore".'
    check_fits(_BYTES_PER_EDGE * component_count**2 // 2, space.device, description, advice)

    # Renumber by descending size. The smaller components are then the queries, so a few small ones take little time.
    components, rows = size_order.argsort()[components].sort(stable=True)
    offsets = [0, *sizes.cumsum(0).tolist()]
    search_context = replace(context, progress=False)
    edges = [rows.new_empty(0, 2)]
    for component in range(context.communicator.rank, component_count - 1, context.communicator.world_size):
        stop = offsets[component + 1]
        queries = rows[stop:]
        nearest = _find_nearest(space, rows[offsets[component] : stop], queries, search_context)
        sort_keys = compute_pair_distances(space, queries, nearest[:, None], search_context)[:, 0]
        closest = _find_group_argmin(sort_keys, components[stop:] - (component + 1), component_count - component - 1)
        edges.append(torch.stack([nearest[closest], queries[closest]], 1))
    return torch.cat(context.communicator.gather(torch.cat(edges)))


def _find_nearest(space: Space, references: Tensor, queries: Tensor, context: ExecutionContext) -> Tensor:
    """Return the nearest of `references` to each of `queries`."""
    if not space.has_coordinates:
        blocks = queries.split(max(get_scratch_bytes(space.device) // (32 * len(references)), 1))
        return references[
            torch.cat([space.compute_sort_keys(block[:, None], references).argmin(1) for block in blocks])
        ]
    subspace = space.replace_points(space.points[torch.cat([references, queries])], len(references))
    neighbors, _ = search_neighbors(subspace, slice(subspace.n, subspace.n + len(queries)), 1, None, context)
    return references[neighbors[:, 0]]


def _find_group_argmin(values: Tensor, groups: Tensor, group_count: int) -> Tensor:
    """Return the index of the first minimum of each group."""
    minima = values.new_full((group_count,), torch.inf).scatter_reduce_(0, groups, values, "amin")
    indices = (values == minima[groups]).nonzero()[:, 0]
    return indices.new_full((group_count,), len(values)).scatter_reduce_(0, groups[indices], indices, "amin")
