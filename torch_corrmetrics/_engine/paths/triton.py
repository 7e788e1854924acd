"""Bellman-Ford on a GPU. A program relaxes the active nodes of a few tiles, for one group of nearby sources."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.memory import get_scratch_bytes
from torch_corrmetrics._engine.paths.graph import DeviceGraph, Graph
from torch_corrmetrics._engine.runtime.triton_runtime import use_device

SOURCES_PER_GROUP = tl.constexpr(128)
TILES_PER_PROGRAM = tl.constexpr(4)
# The time of the interpreter depends on the number of programs, not on their size.
NODES_PER_TILE = tl.constexpr(32 if triton.knobs.runtime.interpret else 2)
UNROLLED_EDGE_COUNT = tl.constexpr(4)  # edges of a node whose loads overlap
ACTIVATED_EDGE_COUNT = tl.constexpr(8)  # per step
ITERATIONS_PER_CHECK = 8  # each convergence check waits for the device
WRITTEN_NODE_COUNT = tl.constexpr(64)  # per program
MAX_GROUP_COUNT = 65_535  # CUDA's limit on the second axis of a grid


def compute_shortest_paths(graph: Graph, sources: Tensor, context: ExecutionContext) -> Tensor:
    """See `torch_corrmetrics._engine.paths.compute_shortest_paths`."""
    device = sources.device
    device_graph = graph.to_device_graph(device)
    sorted_sources, output_rows = device_graph.locality_rank[sources].sort()
    output = torch.empty(len(sources), graph.n, dtype=torch.float64, device=device)
    group_count = get_scratch_bytes(device) // (8 * SOURCES_PER_GROUP.value * graph.n)
    block_size = min(max(group_count, 1), MAX_GROUP_COUNT) * SOURCES_PER_GROUP.value
    with use_device(device):
        for block in context.iterate_blocks(slice(0, len(sources)), block_size, "shortest paths"):
            distances = _relax_until_stable(device_graph, sorted_sources[block])
            _write_rows[(triton.cdiv(graph.n, WRITTEN_NODE_COUNT.value), len(distances))](
                distances_ptr=distances,
                node_numbers_ptr=device_graph.locality_rank,
                output_rows_ptr=output_rows[block],
                output_ptr=output,
                node_count=graph.n,
                source_count=block.stop - block.start,
                enable_fp_fusion=False,
            )
            del distances  # before the next block allocates its own
    return output


def _relax_until_stable(graph: DeviceGraph, sources: Tensor) -> Tensor:
    """Return the distances as `[groups, nodes, SOURCES_PER_GROUP]`."""
    node_count = len(graph.locality_rank)
    group_count = triton.cdiv(len(sources), SOURCES_PER_GROUP.value)
    distances = graph.length.new_full((group_count, node_count, SOURCES_PER_GROUP.value), torch.inf)
    active_until = graph.neighbor.new_zeros(group_count, node_count)  # the last iteration that must relax the node
    last_changed_iteration = graph.neighbor.new_zeros(1)
    shared_arguments = {
        "distances_ptr": distances,
        "active_until_ptr": active_until,
        "edge_starts_ptr": graph.start,
        "neighbors_ptr": graph.neighbor,
        "node_count": node_count,
        "enable_fp_fusion": False,
        # A program branches on flags that other programs write, so two warps could take different branches.
        "num_warps": 1,
    }
    _initialize_sources[(len(sources),)](sources_ptr=sources, **shared_arguments)
    grid = (triton.cdiv(node_count, TILES_PER_PROGRAM.value * NODES_PER_TILE.value), group_count)
    iteration = 0
    while iteration == 0 or last_changed_iteration.item() == iteration:
        for _ in range(ITERATIONS_PER_CHECK):
            iteration += 1
            _relax_nodes[grid](
                last_changed_iteration_ptr=last_changed_iteration,
                edge_lengths_ptr=graph.length,
                iteration=iteration,
                **shared_arguments,
            )
    return distances


@triton.jit(do_not_specialize=["node_count"])
def _initialize_sources(
    distances_ptr: tl.tensor,
    active_until_ptr: tl.tensor,
    edge_starts_ptr: tl.tensor,
    neighbors_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    node_count: int,
) -> None:
    """Set one source's distance to 0, and activate its neighbors."""
    source = tl.load(sources_ptr + tl.program_id(0))
    group_offset = (tl.program_id(0) // SOURCES_PER_GROUP).to(tl.int64) * node_count
    tl.store(distances_ptr + (group_offset + source) * SOURCES_PER_GROUP + tl.program_id(0) % SOURCES_PER_GROUP, 0.0)
    for edge in range(tl.load(edge_starts_ptr + source), tl.load(edge_starts_ptr + source + 1)):
        tl.store(active_until_ptr + group_offset + tl.load(neighbors_ptr + edge), 1)


@triton.jit(do_not_specialize=["node_count", "iteration"])
def _relax_nodes(
    distances_ptr: tl.tensor,
    active_until_ptr: tl.tensor,
    last_changed_iteration_ptr: tl.tensor,
    edge_starts_ptr: tl.tensor,
    neighbors_ptr: tl.tensor,
    edge_lengths_ptr: tl.tensor,
    node_count: int,
    iteration: int,
) -> None:
    """Only this program writes its nodes, and a node that changes activates its neighbors: no race loses an update."""
    group_offset = tl.program_id(1).to(tl.int64) * node_count
    active_until_ptr += group_offset
    group_ptr = distances_ptr + group_offset * SOURCES_PER_GROUP + tl.arange(0, SOURCES_PER_GROUP)[None, :]
    first_node = tl.program_id(0) * (TILES_PER_PROGRAM * NODES_PER_TILE)
    program_nodes = first_node + tl.arange(0, TILES_PER_PROGRAM * NODES_PER_TILE)
    if tl.max(tl.load(active_until_ptr + program_nodes, mask=program_nodes < node_count, other=0)) >= iteration:
        for step in range(TILES_PER_PROGRAM):
            tile = step ^ iteration % 2 * (TILES_PER_PROGRAM - 1)  # odd iterations go backwards
            nodes = first_node + tile * NODES_PER_TILE + tl.arange(0, NODES_PER_TILE)
            is_node = nodes < node_count
            is_active = tl.load(active_until_ptr + nodes, mask=is_node, other=0) >= iteration
            if tl.max(is_active.to(tl.int32)) > 0:
                first_edges = tl.load(edge_starts_ptr + nodes, mask=is_node, other=0)
                degrees = (tl.load(edge_starts_ptr + nodes + 1, mask=is_node, other=0) - first_edges).to(tl.int32)
                node_ptr = group_ptr + nodes.to(tl.int64)[:, None] * SOURCES_PER_GROUP
                old_distances = tl.load(node_ptr, mask=is_active[:, None], other=0.0)
                new_distances = _relax_edges(
                    old_distances,
                    group_ptr,
                    neighbors_ptr + first_edges,
                    edge_lengths_ptr + first_edges,
                    tl.where(is_active, degrees, 0),
                )
                is_shorter = new_distances < old_distances
                tl.store(node_ptr, new_distances, mask=is_shorter)

                changed_degrees = tl.where(tl.max(is_shorter.to(tl.int32), axis=1) > 0, degrees, 0)[:, None]
                for start in range(0, tl.max(changed_degrees), ACTIVATED_EDGE_COUNT):
                    edges = start + tl.arange(0, ACTIVATED_EDGE_COUNT)[None, :]
                    is_edge = edges < changed_degrees
                    neighbors = tl.load(neighbors_ptr + first_edges[:, None] + edges, mask=is_edge, other=0)
                    tl.store(active_until_ptr + neighbors, iteration + 1, mask=is_edge)
                    tl.store(last_changed_iteration_ptr, iteration)


@triton.jit
def _relax_edges(
    distances: tl.tensor,
    group_ptr: tl.tensor,
    neighbors_ptr: tl.tensor,
    edge_lengths_ptr: tl.tensor,
    degrees: tl.tensor,
) -> tl.tensor:
    """Return the minimum of `distances` and the paths through each node's first `degrees` neighbors."""
    for start in range(0, tl.max(degrees), UNROLLED_EDGE_COUNT):
        for offset in tl.static_range(UNROLLED_EDGE_COUNT):
            is_edge = start + offset < degrees
            neighbors = tl.load(neighbors_ptr + start + offset, mask=is_edge, other=0).to(tl.int64)
            neighbor_ptr = group_ptr + neighbors[:, None] * SOURCES_PER_GROUP
            candidates = tl.load(neighbor_ptr, mask=is_edge[:, None], other=float("inf"))
            candidates += tl.load(edge_lengths_ptr + start + offset, mask=is_edge, other=0.0)[:, None]
            distances = tl.where(candidates < distances, candidates, distances)
    return distances


@triton.jit(do_not_specialize=["node_count", "source_count"])
def _write_rows(
    distances_ptr: tl.tensor,
    node_numbers_ptr: tl.tensor,
    output_rows_ptr: tl.tensor,
    output_ptr: tl.tensor,
    node_count: int,
    source_count: int,
) -> None:
    """Transpose a tile of the distances, and undo the renumbering of the nodes and the sorting of the sources."""
    nodes = tl.program_id(0) * WRITTEN_NODE_COUNT + tl.arange(0, WRITTEN_NODE_COUNT)
    is_node = nodes < node_count
    positions = tl.arange(0, SOURCES_PER_GROUP)
    sources = tl.program_id(1) * SOURCES_PER_GROUP + positions
    is_source = sources < source_count
    node_offsets = tl.program_id(1).to(tl.int64) * node_count + tl.load(node_numbers_ptr + nodes, mask=is_node, other=0)
    distances = tl.load(distances_ptr + node_offsets[:, None] * SOURCES_PER_GROUP + positions[None, :])
    output_rows = tl.load(output_rows_ptr + sources, mask=is_source, other=0)
    output_ptr += output_rows[None, :] * node_count + nodes[:, None]
    tl.store(output_ptr, distances, mask=is_node[:, None] & is_source[None, :])
