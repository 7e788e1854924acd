import torch

import torch_corrmetrics as tcm
from benchmarks.data import make_curved_manifold
from tests.registry.case import Case
from torch_corrmetrics import functional as F

x_high, x_low = make_curved_manifold(47, 6)
UNLABELLED_ROWS = {"x_high": x_high, "x_low": x_low}
LABELS = x_low[:, 0].argsort().argsort() // 16


def insert_nan(batch):
    batch["x_low"][-1, 0] = torch.nan
    return batch


def scramble_embedding(batch):
    return batch | {"x_low": batch["x_low"][torch.randperm(47, generator=torch.Generator().manual_seed(0))]}


def make_case(metric_class, function, rows=UNLABELLED_ROWS, label="", **options):
    return Case(
        metric_class,
        function,
        rows,
        insert_nan,
        options,
        half=("x_high", "x_low"),
        label=label,
        worse=scramble_embedding,
    )


CASES = [
    make_case(tcm.Trustworthiness, F.trustworthiness, k=3),
    make_case(tcm.Trustworthiness, F.trustworthiness, label="per-sample", k=3, average="none", metric="cosine"),
    make_case(tcm.Continuity, F.continuity, k=3, metric="manhattan"),
    make_case(tcm.KNNPreservation, F.knn_preservation, k=3, flexibility=2.0),
    make_case(tcm.LCMC, F.lcmc, k=3),
    make_case(tcm.MeanRelativeRankError, F.mean_relative_rank_error, k=3),
    make_case(tcm.NeighborhoodHit, F.neighborhood_hit, {"x_low": x_low, "labels": LABELS}, k=3),
    make_case(tcm.CoRankingCurve, F.co_ranking_curve),
    make_case(tcm.RNXAUC, F.rnx_auc, k_max=8),
    make_case(tcm.EmbeddingEvaluator, F.evaluate_embedding),
    make_case(
        tcm.EmbeddingEvaluator,
        F.evaluate_embedding,
        {**UNLABELLED_ROWS, "labels": LABELS},
        label="mixed",
        metrics=[tcm.NeighborhoodHit(2), tcm.MeanRelativeRankError(4), tcm.RNXAUC()],
    ),
]
