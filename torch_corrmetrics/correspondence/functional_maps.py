"""The deviation of functional maps from those of an isometry."""

import math
from collections.abc import Sequence
from typing import Unpack

from torch import Tensor

from torch_corrmetrics._metric.inputs import Array, check_finite
from torch_corrmetrics._metric.table import Table, concatenate
from torch_corrmetrics.correspondence._core.base import CorrespondenceMetric, Sums, score_pairs
from torch_corrmetrics.correspondence._core.batch import Batch
from torch_corrmetrics.correspondence._core.options import (
    BatchInputs,
    PairClassOptions,
    PairOptions,
)

KEY_INPUTS = {"orthogonality": ("fmap12",), "bijectivity": ("fmap21",), "commutativity": ("evals_a", "evals_b")}
CPU_BLOCK_ENTRIES = 2**18  # of each stack of matrices, so that a block stays in the cache
GPU_BLOCK_ENTRIES = 2**24


class FunctionalMapResiduals(CorrespondenceMetric):
    """A dict of squared Frobenius norms, each present if its inputs are given.

    | key | residual | inputs |
    | --- | --- | --- |
    | `orthogonality` | `C₁₂ᵀC₁₂ − I` | `fmap12` |
    | `bijectivity` | `C₂₁C₁₂ − I` | `fmap21` too |
    | `commutativity` | `C₁₂Λ_a − Λ_bC₁₂` | `evals_a` and `evals_b` too |

    Eigenvalues beyond the size of `fmap12` are ignored. The options are those of `CorrespondenceMetric`.

    Example:
        >>> FunctionalMapResiduals()([[1, 0], [0, 2]])
        {'orthogonality': tensor(9., dtype=torch.float64)}
    """

    higher_is_better = False
    plot_lower_bound = 0.0
    required_inputs = ("fmap12",)
    optional_inputs = ("fmap21", "evals_a", "evals_b")
    result_keys = tuple(KEY_INPUTS)

    def __init__(self, **kwargs: Unpack[PairClassOptions]) -> None:
        super().__init__(**kwargs)

    def update(
        self,
        fmap12: Array,
        *,
        fmap21: Array | None = None,
        evals_a: Array | None = None,
        evals_b: Array | None = None,
        **inputs: Unpack[BatchInputs],
    ) -> None:
        """Add a pair or a batch of pairs. The metric's function describes the inputs."""
        self._store_batch(fmap12=fmap12, fmap21=fmap21, evals_a=evals_a, evals_b=evals_b, **inputs)

    def score_batch(self, batch: Batch) -> dict[str, Sums]:
        names = [name for name in ("fmap12", *self.optional_inputs) if name in batch]
        if ("evals_a" in names) != ("evals_b" in names):
            raise ValueError(f"`evals_a` and `evals_b` must be given together, but got only {', '.join(names)}.")
        block_entries = CPU_BLOCK_ENTRIES if batch.device.type == "cpu" else GPU_BLOCK_ENTRIES
        max_pair_count = block_entries // max(*batch.sizes["k_a"], *batch.sizes["k_b"]) ** 2
        groups = [_compute_residuals(batch, names, pairs) for pairs in batch.split_pairs(names, max_pair_count)]
        return {key: (concatenate([residuals[key] for residuals in groups]), 1) for key in groups[0]}

    def _get_key_inputs(self, key: str | None) -> Sequence[str]:
        return KEY_INPUTS[key or "orthogonality"]


def _compute_residuals(batch: Batch, names: list[str], pairs: slice) -> Table:
    """Return each residual whose inputs are present, as `[pairs]`."""
    stacks = {name: batch.get_stack(name, pairs).double() for name in names}
    fmap12 = stacks["fmap12"]
    matrices = {"orthogonality": _subtract_identity(fmap12.mT @ fmap12)}
    if "fmap21" in stacks:
        matrices["bijectivity"] = _subtract_identity(stacks["fmap21"] @ fmap12)
    if "evals_a" in stacks:
        matrices["commutativity"] = fmap12 * (stacks["evals_a"].unsqueeze(1) - stacks["evals_b"].unsqueeze(2))
    pair_count = pairs.stop - pairs.start
    residuals = {key: matrix.square_().sum((1, 2)).expand(pair_count) for key, matrix in matrices.items()}
    # Any NaN or inf among the inputs reaches a residual.
    if batch.validate and not math.isfinite(concatenate(list(residuals.values())).sum().item()):
        for name, stack in stacks.items():
            check_finite(name, stack)
    return residuals


def _subtract_identity(matrices: Tensor) -> Tensor:
    matrices.diagonal(0, 1, 2).sub_(1)
    return matrices


def functional_map_residuals(
    fmap12: Array,
    *,
    fmap21: Array | None = None,
    evals_a: Array | None = None,
    evals_b: Array | None = None,
    **options: Unpack[PairOptions],
) -> dict[str, Tensor]:
    """The deviation of functional maps from an isometry's: `FunctionalMapResiduals` of one pair or batch.

    Args:
        fmap12: `[k_b, k_a]`, the functional map C₁₂. Any input may be a batch.
        fmap21: `[k_a, k_b]`, the functional map C₂₁.
        evals_a: `[k_a]`, A's Laplacian eigenvalues. Further ones are ignored.
        evals_b: `[k_b]`, B's.
        options: the other options of `FunctionalMapResiduals`.

    Returns:
        `orthogonality`, and `bijectivity` and `commutativity` if their inputs are given.
    """
    return score_pairs(
        FunctionalMapResiduals, fmap12=fmap12, fmap21=fmap21, evals_a=evals_a, evals_b=evals_b, **options
    )
