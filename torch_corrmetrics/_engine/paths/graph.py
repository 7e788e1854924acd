"""An undirected graph with edge lengths."""

from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from torch_corrmetrics._memoize import Memoized

if TYPE_CHECKING:
    from scipy.sparse import csr_array

SPARSE_SOURCE_FRACTION = 1 / 32  # fewer sources than this fraction of the nodes are too far apart to share a pass
LANDMARK_COUNT = 4
MAX_UNORDERED_NODE_COUNT = 128  # in a smaller graph, locality does not matter
CPU = torch.device("cpu")


class DeviceGraph(NamedTuple):
    """A graph as tensors, renumbered in locality order. `locality_rank` is each original node's new index."""

    start: Tensor
    neighbor: Tensor
    length: Tensor
    locality_rank: Tensor


class Edges(NamedTuple):
    """A graph's arrays, as the CPU kernels take them."""

    start: np.ndarray
    neighbor: np.ndarray
    length: np.ndarray


class Graph(Memoized):
    """A graph in CSR format on the host, with each edge stored in both directions. An edge may have length 0.

    Attributes:
        n: the number of nodes.
        start: `[n + 1]` int64; the edges of node v are `start[v]:start[v + 1]`.
        neighbor: int32, the node at each edge's other end.
        length: float64, finite and not negative.
        points: `[n, 3]` float64, if the edges are straight lines between points in space.
        device: the device of `order`.
    """

    def __init__(
        self,
        start: np.ndarray,
        neighbor: np.ndarray,
        length: np.ndarray,
        points: np.ndarray | None = None,
        device: torch.device = CPU,
    ) -> None:
        self.n = len(start) - 1
        self.start = start.astype(np.int64)
        self.neighbor = neighbor.astype(np.int32)
        self.length = length
        self.points = points
        self.device = device
        self.edges = Edges(self.start, self.neighbor, self.length)

    @classmethod
    def from_edges(
        cls, node_count: int, tails: Tensor, heads: Tensor, lengths: Tensor, points: np.ndarray | None = None
    ) -> Self:
        """Connect each tail to its head. Self-loops are dropped, and of parallel edges the shortest is kept."""
        from scipy.sparse import csr_array

        tail_nodes = tails.long().cpu().numpy().ravel()
        head_nodes = heads.long().cpu().numpy().ravel()
        is_edge = tail_nodes != head_nodes
        edge_keys = (np.minimum(tail_nodes, head_nodes) * node_count + np.maximum(tail_nodes, head_nodes))[is_edge]
        edge_lengths = lengths.double().cpu().numpy().ravel()[is_edge]
        order = edge_keys.argsort()
        group_starts = np.flatnonzero(np.diff(edge_keys[order], prepend=-1))
        min_lengths = np.minimum.reduceat(edge_lengths[order], group_starts)
        # The matrix holds 1-based edge indices instead of lengths, because SciPy would drop a length of 0.
        edge_indices = np.arange(1, len(group_starts) + 1)
        coordinates = np.divmod(edge_keys[order[group_starts]], node_count)
        upper = csr_array((edge_indices, coordinates), shape=(node_count, node_count))
        symmetric = upper + upper.T
        return cls(symmetric.indptr, symmetric.indices, min_lengths[symmetric.data - 1], points, tails.device)

    @property
    def nbytes(self) -> int:
        """The size including the components, the locality order and one renumbered copy."""
        return 2 * sum(array.nbytes for array in self.edges) + 40 * self.n

    @property
    def tail(self) -> np.ndarray:
        """The node that each edge leaves."""
        return np.repeat(np.arange(self.n), np.diff(self.start))

    @cached_property
    def typical_edge_length(self) -> float:
        """The mean length of a sample of the edges; 0 if there are none."""
        return float(self.length[:: len(self.length) // 256 + 1].mean()) if len(self.length) else 0.0

    @cached_property
    def matrix(self) -> "csr_array":
        """The same graph for `scipy.sparse.csgraph`."""
        from scipy.sparse import csr_array

        return csr_array((self.length, self.neighbor, self.start.astype(np.int32)), shape=(self.n, self.n))

    @cached_property
    def component(self) -> np.ndarray:
        """Each node's connected component, numbered from 0."""
        from scipy.sparse.csgraph import connected_components

        return connected_components(self.matrix, connection="strong")[1]  # equals "weak" here, and needs no transpose

    @cached_property
    def locality_order(self) -> np.ndarray:
        """The nodes, component by component, such that nodes that are close in the list are close in the graph."""
        from scipy.spatial import KDTree

        if self.n <= MAX_UNORDERED_NODE_COUNT:
            return np.argsort(self.component, kind="stable")
        coordinates = self._compute_landmark_distances() if self.points is None else self.points
        order = KDTree(coordinates, leafsize=8).indices
        return order[np.argsort(self.component[order], kind="stable")]

    @cached_property
    def locality_rank(self) -> np.ndarray:
        """Each node's index in `locality_order`."""
        indices = np.empty(self.n, np.int64)
        indices[self.locality_order] = np.arange(self.n)
        return indices

    @cached_property
    def order(self) -> Tensor:
        """`locality_order` as a tensor. Close sources are solved fastest together, so take blocks from it."""
        return torch.from_numpy(self.locality_order).to(self.device, torch.int64)

    def to_device_graph(self, device: torch.device) -> DeviceGraph:
        """Return this graph on `device`, renumbered in locality order so that neighbours are close in memory."""
        return self.get_or_compute(Graph._create_device_graph, device)

    def extract_subgraph(self, nodes: np.ndarray) -> "Graph":
        """Return the subgraph of whole components, with the nodes numbered in the order of `nodes`."""
        rows = self.matrix[nodes]
        new_indices = np.empty(self.n, np.int32)
        new_indices[nodes] = np.arange(len(nodes))
        points = None if self.points is None else self.points.take(nodes, axis=0)
        return Graph(rows.indptr, new_indices[rows.indices], rows.data, points)

    def _create_device_graph(self, device: torch.device) -> DeviceGraph:
        arrays = (*self.extract_subgraph(self.locality_order).edges, self.locality_rank)
        return DeviceGraph(*(torch.from_numpy(array).to(device) for array in arrays))

    def _compute_landmark_distances(self) -> np.ndarray:
        """Return coordinates for nodes that have none: their distances to a few distant nodes of their component."""
        from scipy.sparse.csgraph import dijkstra

        last_indices = np.bincount(self.component).cumsum() - 1
        nearest_distances = np.full(self.n, np.inf)
        columns = []
        for _ in range(LANDMARK_COUNT):
            landmarks = np.lexsort((nearest_distances, self.component))[last_indices]  # each component's farthest node
            columns.append(dijkstra(self.matrix, indices=landmarks, min_only=True))
            nearest_distances = np.minimum(nearest_distances, columns[-1])
        return np.stack(columns, axis=1)
