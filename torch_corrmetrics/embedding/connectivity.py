"""Whether each class is connected in the nearest-neighbour graph of an embedding."""

from typing import Unpack

import numpy as np
from torch import Tensor

from torch_corrmetrics._metric.functional import compute_stateless
from torch_corrmetrics._metric.inputs import Array, validate_integer
from torch_corrmetrics.embedding._core.base import EmbeddingMetric
from torch_corrmetrics.embedding._core.options import (
    EmbeddingClassOptions,
    EmbeddingOptions,
)
from torch_corrmetrics.embedding._core.requirements import (
    require_shared_class,
)
from torch_corrmetrics.embedding._core.samples import Samples


class GraphConnectivity(EmbeddingMetric):
    """Does each class form one connected region? From 0 to 1, which is best. Equals scib-metrics' `graph_connectivity`.

    Each sample has a directed edge to those of its `k` nearest others that are of its class. The score is the mean over
    the classes of the share of the class in its largest strongly connected component. The distance is `metric_low`.

    Args:
        k: the number of neighbours, at most n − 2.
        kwargs: the options of `EmbeddingMetric`.

    Example:
        >>> GraphConnectivity(k=1)([0, 1, 10, 11, 20, 21], list("aabbaa"))
        tensor(0.7500, dtype=torch.float64)
    """

    higher_is_better = True
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0
    required_inputs = ("x_low", "labels")

    def __init__(self, k: int = 14, **kwargs: Unpack[EmbeddingClassOptions]) -> None:
        super().__init__(**kwargs)
        self.k = validate_integer("k", k)

    def update(self, x_low: Array, labels: Array, *, index: Array | None = None) -> None:  # type: ignore[override]
        """Add samples: their `[n, d]` embedding, their `[n]` labels, and optionally their ids."""
        self._store_batch(x_low=x_low, labels=labels, index=index)

    def plan(self, samples: Samples) -> None:
        samples.expect(neighbors_low=self.k)

    def score(self, samples: Samples) -> float:
        from scipy.sparse import csr_array
        from scipy.sparse.csgraph import connected_components

        samples._require_neighbors(self.k)
        require_shared_class(samples)
        classes = samples.classes.cpu().numpy()
        neighbors = samples.neighbors_low(self.k).cpu().numpy()
        is_edge = classes[neighbors] == classes[:, None]
        row_offsets = np.append(0, is_edge.sum(1).cumsum())
        graph = csr_array((np.ones(row_offsets[-1]), neighbors[is_edge], row_offsets), shape=(samples.n, samples.n))
        _, components = connected_components(graph, connection="strong")
        largest_sizes = np.zeros(samples.n_classes, dtype=np.int64)
        np.maximum.at(largest_sizes, classes, np.bincount(components)[components])
        return float(np.mean(largest_sizes / np.bincount(classes)))


def graph_connectivity(
    x_low: Array, labels: Array, k: int = 14, *, index: Array | None = None, **options: Unpack[EmbeddingOptions]
) -> Tensor:
    """Does each class form one connected region of the embedding? `GraphConnectivity` has the formula.

    Args:
        x_low: `[n, d]`, the embedding.
        labels: `[n]`, each sample's class, of any hashable type.
        k: the number of neighbours, besides the sample itself.
        index: `[n]`, the samples' ids.
        options: those of `EmbeddingMetric`, such as `metric_low`.

    Returns:
        A number from 0 to 1, which is best.
    """
    return compute_stateless(GraphConnectivity, {"k": k, **options}, x_low=x_low, labels=labels, index=index)
