"""Trustworthiness and continuity that count only the errors that misrepresent the classes."""

from typing import Unpack

from torch import Tensor

from torch_corrmetrics._metric.functional import compute_stateless
from torch_corrmetrics._metric.inputs import Array, validate_integer
from torch_corrmetrics.embedding._core.options import PerSampleClassOptions, PerSampleOptions
from torch_corrmetrics.embedding._core.per_sample import PerSampleMetric
from torch_corrmetrics.embedding._core.requirements import require_shared_class, require_two_classes
from torch_corrmetrics.embedding._core.samples import Samples
from torch_corrmetrics.embedding.neighborhoods import score_ranks


class ClassAwareTrustworthiness(PerSampleMetric):
    """`Trustworthiness`, penalized only for false neighbours of another class. 1 is best. Equals zadu's `ca_tnc`.

    Args:
        k: the number of neighbours, at most n − 2.
        kwargs: the options of `PerSampleMetric`.

    Example:
        >>> ClassAwareTrustworthiness(k=1)([0, 1, 3, 7], [0, 5, 6, 20], labels=["a", "a", "b", "b"])
        tensor(0.8750, dtype=torch.float64)
    """

    higher_is_better = True
    plot_upper_bound = 1.0
    required_inputs = ("x_high", "x_low", "labels")

    def __init__(self, k: int = 10, **kwargs: Unpack[PerSampleClassOptions]) -> None:
        super().__init__(**kwargs)
        self.k = validate_integer("k", k)

    def plan(self, samples: Samples) -> None:
        samples.expect(ranks_in_high=self.k, neighbors_low=self.k)

    def score_queries(self, samples: Samples) -> Tensor:
        ranks = samples.ranks_in_high(self.k)
        classes = samples.classes
        require_two_classes(samples)
        is_other_class = classes[samples.neighbors_low(self.k)] != classes[samples.queries, None]
        return score_ranks(ranks.where(is_other_class, 0), samples.n)


def class_aware_trustworthiness(
    x_high: Array,
    x_low: Array,
    labels: Array,
    k: int = 10,
    *,
    index: Array | None = None,
    **options: Unpack[PerSampleOptions],
) -> Tensor:
    """Are neighbours of another class close in the data too? `ClassAwareTrustworthiness` has the formula.

    Args:
        x_high: `[n, ...]`, the data, dense or sparse.
        x_low: `[n, d]`, the embedding.
        labels: `[n]`, each sample's class, of any hashable type.
        k: the number of neighbours.
        index: `[n]`, the samples' ids.
        options: those of `PerSampleMetric`.

    Returns:
        A number from 0 to 1, or `[n]` of them with `average="none"`.
    """
    return compute_stateless(
        ClassAwareTrustworthiness, {"k": k, **options}, x_high=x_high, x_low=x_low, labels=labels, index=index
    )


class ClassAwareContinuity(PerSampleMetric):
    """`Continuity`, penalized only for lost neighbours of the same class. 1 is best. Equals zadu's `ca_tnc`.

    Args:
        k: the number of neighbours, at most n − 2.
        kwargs: the options of `PerSampleMetric`.

    Example:
        >>> ClassAwareContinuity(k=1)([0, 1, 3, 7], [0, 5, 6, 20], labels=["a", "b", "b", "b"])
        tensor(1., dtype=torch.float64)
    """

    higher_is_better = True
    plot_upper_bound = 1.0
    required_inputs = ("x_high", "x_low", "labels")

    def __init__(self, k: int = 10, **kwargs: Unpack[PerSampleClassOptions]) -> None:
        super().__init__(**kwargs)
        self.k = validate_integer("k", k)

    def plan(self, samples: Samples) -> None:
        samples.expect(ranks_in_low=self.k, neighbors_high=self.k)

    def score_queries(self, samples: Samples) -> Tensor:
        ranks = samples.ranks_in_low(self.k)
        classes = samples.classes
        require_shared_class(samples)
        is_same_class = classes[samples.neighbors_high(self.k)] == classes[samples.queries, None]
        return score_ranks(ranks.where(is_same_class, 0), samples.n)


def class_aware_continuity(
    x_high: Array,
    x_low: Array,
    labels: Array,
    k: int = 10,
    *,
    index: Array | None = None,
    **options: Unpack[PerSampleOptions],
) -> Tensor:
    """Do neighbours of the same class stay close? `ClassAwareContinuity` has the formula.

    Args:
        x_high: `[n, ...]`, the data, dense or sparse.
        x_low: `[n, d]`, the embedding.
        labels: `[n]`, each sample's class, of any hashable type.
        k: the number of neighbours.
        index: `[n]`, the samples' ids.
        options: those of `PerSampleMetric`.

    Returns:
        A number from 0 to 1, or `[n]` of them with `average="none"`.
    """
    return compute_stateless(
        ClassAwareContinuity, {"k": k, **options}, x_high=x_high, x_low=x_low, labels=labels, index=index
    )
