from dataclasses import replace

import torch

import torch_corrmetrics as tcm
from tests.registry.embedding import LABELS, make_case, x_high, x_low
from torch_corrmetrics import functional as F

BATCH_LABELS = torch.arange(47) % 2
EMBEDDING = {"x_low": x_high}
CLASS_ROWS = {"x_low": x_low, "labels": LABELS}
REFERENCE_ROWS = {**CLASS_ROWS, "is_reference": torch.arange(47) % 3 > 0}
BATCH_ROWS = {"x_low": x_low, "batch_labels": BATCH_LABELS}


def collapse_embedding(batch):
    return batch | {"x_low": 1 + batch["x_low"][:, :1] + 1e-2 * batch["x_low"]}


def separate_batches(batch):
    return batch | {"x_low": batch["x_low"] + 100 * batch["batch_labels"][:, None]}


def make_collapse_case(*args, **options):
    return replace(make_case(*args, EMBEDDING, **options), worse=collapse_embedding)


def make_batch_case(metric_class, function, rows=BATCH_ROWS, **options):
    return replace(make_case(metric_class, function, rows, **options), worse=separate_batches)


CASES = [
    make_collapse_case(tcm.EffectiveRank, F.effective_rank),
    make_collapse_case(tcm.EffectiveRank, F.effective_rank, label="covariance", spectrum="covariance"),
    make_collapse_case(tcm.ParticipationRatio, F.participation_ratio),
    make_collapse_case(tcm.Uniformity, F.uniformity),
    make_case(tcm.RetrievalAccuracy, F.retrieval_accuracy, CLASS_ROWS),
    make_case(tcm.RetrievalAccuracy, F.retrieval_accuracy, REFERENCE_ROWS, label="gallery", average="macro"),
    make_case(tcm.KNNAccuracy, F.knn_accuracy, REFERENCE_ROWS, label="probe", k=3),
    make_case(tcm.GraphConnectivity, F.graph_connectivity, CLASS_ROWS, k=5),
    make_batch_case(tcm.KBET, F.kbet, k=7),
    make_batch_case(tcm.BRAS, F.bras, {**BATCH_ROWS, "labels": LABELS}),
    make_case(tcm.LinearConsistency, F.linear_consistency, {"x_high": x_low[:, :1] + x_high[:, :1], "x_low": x_low}),
    # These are independent of the scale of a neighbourhood, so no noise is slight for duplicate rows.
    replace(make_collapse_case(tcm.IntrinsicDimension, F.intrinsic_dimension), has_noise_limit=False),
    replace(make_case(tcm.CLISI, F.clisi, CLASS_ROWS, perplexity=3), has_noise_limit=False),
    replace(make_batch_case(tcm.ILISI, F.ilisi, perplexity=3), has_noise_limit=False),
]
