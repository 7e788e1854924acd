from dataclasses import replace

import torch_corrmetrics as tcm
from tests.registry.embedding import LABELS, UNLABELLED_ROWS, make_case, x_high, x_low
from torch_corrmetrics import functional as F

LABELLED_EMBEDDING = {"x_low": x_low, "labels": LABELS}
LABELLED_ROWS = {**UNLABELLED_ROWS, "labels": LABELS}


def fold_embedding(batch):
    """A scrambled embedding would have no peak."""
    return batch | {"x_low": batch["x_low"].abs()}


CASES = [
    make_case(tcm.Silhouette, F.silhouette, LABELLED_EMBEDDING),
    make_case(tcm.KNNAccuracy, F.knn_accuracy, LABELLED_EMBEDDING, k=3),
    make_case(tcm.DistanceConsistency, F.distance_consistency, LABELLED_EMBEDDING),
    make_case(tcm.ClassAwareTrustworthiness, F.class_aware_trustworthiness, LABELLED_ROWS, k=3),
    make_case(tcm.ClassAwareContinuity, F.class_aware_continuity, LABELLED_ROWS, k=3),
    make_case(tcm.DensityDivergence, F.density_divergence),
    replace(make_case(tcm.LocalGlobalQuality, F.local_global_quality), worse=fold_embedding),
    make_case(tcm.CKA, F.cka, debiased=False),
    make_case(tcm.CKA, F.cka, label="default"),
    make_case(tcm.CKA, F.cka, {"x_high": x_high.repeat(1, 10), "x_low": x_low}, label="wide", debiased=True),
]
