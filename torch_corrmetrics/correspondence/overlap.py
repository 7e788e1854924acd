"""Partial shapes: the accuracy of the predicted overlap region."""

from typing import Literal, Unpack

from torch import Tensor

from torch_corrmetrics._metric.inputs import Array, check_choice, validate_number
from torch_corrmetrics.correspondence._core.base import CorrespondenceMetric, Sums, score_pairs
from torch_corrmetrics.correspondence._core.batch import Batch
from torch_corrmetrics.correspondence._core.batch_ops import (
    count_true,
    mark_indices,
)
from torch_corrmetrics.correspondence._core.inputs import Shapes, Truth
from torch_corrmetrics.correspondence._core.options import (
    BatchInputs,
    OverlapPCKClassOptions,
    OverlapPCKOptions,
    PairClassOptions,
    PairOptions,
)
from torch_corrmetrics.correspondence.pck import PCKAUC

type Side = Literal["a", "b", "both"]

SIDE_INPUTS = {  # for each side, the names of the predicted and the true overlap
    "a": [("overlap_ab", "mask_a")],
    "b": [("overlap_ba", "mask_b")],
    "both": [("overlap_ab", "mask_a"), ("overlap_ba", "mask_b")],
}


class OverlapIoU(CorrespondenceMetric):
    """The intersection over union of the predicted overlap `score ≥ threshold` and the true one `mask > 0.5`.

    It is 1 if both are empty.

    Args:
        threshold: the score from which a vertex is predicted to lie in the overlap. If it lies between 0 and 1, so
            must the scores.
        side: `"a"` takes `overlap_ab` and `mask_a`; `"b"` takes `overlap_ba` and `mask_b`; `"both"` is their mean.
        kwargs: those of `CorrespondenceMetric`.

    Example:
        >>> OverlapIoU()([0.9, 0.6, 0.2, 0.1], mask_a=[1, 0, 1, 0])
        tensor(0.3333, dtype=torch.float64)
    """

    higher_is_better = True
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0
    optional_inputs = ()

    def __init__(self, threshold: float = 0.5, side: Side = "a", **kwargs: Unpack[PairClassOptions]) -> None:
        super().__init__(**kwargs)
        check_choice("side", side, Side)
        self.threshold = validate_number("threshold", threshold)
        self.side = side
        self.required_inputs = tuple(name for names in SIDE_INPUTS[side] for name in names)

    def update(
        self,
        prediction: Array | None = None,
        /,
        *,
        overlap_ab: Array | None = None,
        overlap_ba: Array | None = None,
        mask_a: Array | None = None,
        mask_b: Array | None = None,
        **inputs: Unpack[BatchInputs],
    ) -> None:
        """Add a pair or a batch of pairs. The metric's function describes the inputs."""
        self._store_batch(
            prediction=prediction, overlap_ab=overlap_ab, overlap_ba=overlap_ba, mask_a=mask_a, mask_b=mask_b, **inputs
        )

    def score_batch(self, batch: Batch) -> Sums:
        ratios = []
        for scores_name, mask_name in SIDE_INPUTS[self.side]:
            is_predicted = batch.get_predicted_overlap(scores_name, self.threshold)
            is_true = batch.get_true_overlap(mask_name)
            ratio = count_true(is_predicted & is_true).double() / count_true(is_predicted | is_true)
            ratios.append(ratio.nan_to_num_(nan=1))
        return ratios[0] if len(ratios) == 1 else (ratios[0] + ratios[1]) / 2, 1


def overlap_iou(
    prediction: Array | None = None,
    /,
    *,
    overlap_ab: Array | None = None,
    overlap_ba: Array | None = None,
    mask_a: Array | None = None,
    mask_b: Array | None = None,
    threshold: float = 0.5,
    side: Side = "a",
    **options: Unpack[PairOptions],
) -> Tensor:
    """The predicted against the true overlap: `OverlapIoU` of one pair or batch.

    Args:
        prediction: `overlap_ab`, or `overlap_ba` for `side="b"`. Any input may be a batch.
        overlap_ab: `[n_a]`, the predicted overlap scores on A.
        overlap_ba: `[n_b]`, the predicted overlap scores on B.
        mask_a: `[n_a]`, A's true overlap: inside where over 0.5.
        mask_b: `[n_b]`, B's true overlap: inside where over 0.5.
        threshold: as for `OverlapIoU`.
        side: as for `OverlapIoU`.
        options: the other options of `OverlapIoU`, and a padded batch's `n_a` and `n_b`.

    Returns:
        A float64 scalar; `[batch]` under `average="none"`.
    """
    return score_pairs(
        OverlapIoU,
        prediction=prediction,
        overlap_ab=overlap_ab,
        overlap_ba=overlap_ba,
        mask_a=mask_a,
        mask_b=mask_b,
        threshold=threshold,
        side=side,
        **options,
    )


class OverlapPCKAUC(PCKAUC):
    """`PCKAUC` of a map together with its predicted overlap on B.

    A ground-truth row is scored only if its vertex of B is predicted to lie in the overlap, and truly does. `update`
    takes the inputs of `GeodesicError`, `overlap_ba`, and optionally `mask_b`.

    With `mask_b`, that is the true overlap, and each vertex of B whose prediction differs from it adds one miss.
    Without it, the true overlap is the vertices that have a ground truth: each row that is not predicted is a miss,
    and so is each predicted vertex that has no row.

    Args:
        t_max: as for `PCKAUC`.
        n_steps: as for `PCKAUC`.
        threshold: the score from which a vertex is predicted to lie in the overlap.
        kwargs: as for `PCKAUC`.

    Example:
        >>> dist_a = [[0, 1, 4], [1, 0, 3], [4, 3, 0]]
        >>> OverlapPCKAUC()([0, 1, 2, 2], corr_a=[0, 1, 2, -1], overlap_ba=[0.9, 0.8, 0.1, 0.7], dist_a=dist_a)
        tensor(0.5000, dtype=torch.float64)
    """

    required_inputs = ("overlap_ba",)
    optional_inputs = ("mask_b",)

    def __init__(
        self, t_max: float = 0.2, n_steps: int = 100, threshold: float = 0.5, **kwargs: Unpack[OverlapPCKClassOptions]
    ) -> None:
        super().__init__(t_max, n_steps, masked=False, **kwargs)
        self.threshold = validate_number("threshold", threshold)

    def update(  # type: ignore[override]
        self,
        p2p21: Array | None = None,
        *,
        barycentric_ba: Array | None = None,
        points_ba: Array | None = None,
        shape_a: Shapes = None,
        dist_a: Array | None = None,
        corr_a: Truth | None = None,
        corr_b: Array | None = None,
        corr_a_sym: Array | None = None,
        scale_a: Array | float | None = None,
        overlap_ba: Array | None = None,
        mask_b: Array | None = None,
        **inputs: Unpack[BatchInputs],
    ) -> None:
        """Add a pair or a batch of pairs. The metric's function describes the inputs."""
        self._store_batch(
            p2p21=p2p21,
            barycentric_ba=barycentric_ba,
            points_ba=points_ba,
            shape_a=shape_a,
            dist_a=dist_a,
            corr_a=corr_a,
            corr_b=corr_b,
            corr_a_sym=corr_a_sym,
            scale_a=scale_a,
            overlap_ba=overlap_ba,
            mask_b=mask_b,
            **inputs,
        )

    def score_batch(self, batch: Batch) -> Sums:
        scale = self._get_scale(batch)
        errors = batch.errors(self._distance_method, symmetry=self.symmetry, snap=True)
        is_predicted = batch.get_predicted_overlap("overlap_ba", self.threshold)
        if "mask_b" in batch:
            is_true = batch.get_true_overlap("mask_b")
            scored_errors = errors.restrict_to(batch.at_truth(is_predicted & is_true)).apply_missing(self.missing)
            misclassified_count = count_true(is_predicted ^ is_true).unsqueeze(1)
            return self._compute_totals(scored_errors, scale), scored_errors.count + misclassified_count

        is_row_predicted = batch.at_truth(is_predicted)
        scored_errors = errors.restrict_to(is_row_predicted).apply_missing(self.missing)
        row_count = scored_errors.count + errors.total(~is_row_predicted) if self.missing == "ignore" else errors.count

        _, corr_b, is_counted = batch.truth
        true_vertices = batch.get_identity("n_b") if corr_b is None else corr_b
        if is_counted is not None:
            true_vertices = true_vertices.where(is_counted, -1)
        has_truth = mark_indices(true_vertices, is_predicted.shape[1], has_missing=is_counted is not None)
        point_count = count_true(is_predicted & ~has_truth).unsqueeze(1) + row_count
        if isinstance(row_count, Tensor):  # a pair without ground truth is left out
            point_count = point_count * (row_count > 0)
        return self._compute_totals(scored_errors, scale), point_count


def overlap_pck_auc(
    p2p21: Array | None = None,
    *,
    barycentric_ba: Array | None = None,
    points_ba: Array | None = None,
    shape_a: Shapes = None,
    dist_a: Array | None = None,
    corr_a: Truth | None = None,
    corr_b: Array | None = None,
    corr_a_sym: Array | None = None,
    scale_a: Array | float | None = None,
    overlap_ba: Array | None = None,
    mask_b: Array | None = None,
    t_max: float = 0.2,
    n_steps: int = 100,
    threshold: float = 0.5,
    **options: Unpack[OverlapPCKOptions],
) -> Tensor:
    """PCK-AUC in which a wrong overlap prediction is a miss: `OverlapPCKAUC` of one pair or batch.

    Args:
        p2p21: `[n_b]`, the predicted vertex of A for each vertex of B, or −1. Any input may be a batch.
        barycentric_ba: in place of `p2p21`, `[n_b, 4]` rows of a face of A and three weights; or sparse `[n_b, n_a]`.
        points_ba: in place of `p2p21`, `[n_b, 3]` positions, with `distance="euclidean"`.
        shape_a: a `Shape`, `(vertices, faces)`, `[n_a, 3]` vertices or a mesh object.
        dist_a: `[n_a, n_a]` distances, in place of the shape's geodesics.
        corr_a: `[m]`, the true vertices of A; or `"identity"`.
        corr_b: `[m]`, the vertices of B that they belong to; by default all.
        corr_a_sym: `[m]`, the mirror image of `corr_a`, for `symmetry`.
        scale_a: one number, for `normalize="given"`.
        overlap_ba: `[n_b]`, the predicted overlap scores on B.
        mask_b: `[n_b]`, B's true overlap: inside where over 0.5.
        t_max: as for `OverlapPCKAUC`.
        n_steps: as for `OverlapPCKAUC`.
        threshold: as for `OverlapPCKAUC`.
        options: the other options of `OverlapPCKAUC`, and a padded batch's `n_a` and `n_b`.

    Returns:
        A float64 scalar; `[batch]` under `average="none"`.
    """
    return score_pairs(
        OverlapPCKAUC,
        p2p21=p2p21,
        barycentric_ba=barycentric_ba,
        points_ba=points_ba,
        shape_a=shape_a,
        dist_a=dist_a,
        corr_a=corr_a,
        corr_b=corr_b,
        corr_a_sym=corr_a_sym,
        scale_a=scale_a,
        overlap_ba=overlap_ba,
        mask_b=mask_b,
        t_max=t_max,
        n_steps=n_steps,
        threshold=threshold,
        **options,
    )
