import numpy as np
import torch

import torch_corrmetrics as tcm
from tests.reconstruction.reference import make_noisy_map, make_noisy_ring, make_random_split
from tests.registry.case import Case
from torch_corrmetrics import functional as F

N = 61
RING = dict(zip(("embedding", "target"), map(torch.from_numpy, make_noisy_ring(N)), strict=True))
MAP = dict(zip(("embedding", "target"), map(torch.from_numpy, make_noisy_map(N, width=3)), strict=True))
GAPPED = {**RING, "target": RING["target"].index_fill(0, torch.tensor([1, 2, 30, 44]), torch.nan)}
ANGLES = {"angles": RING["embedding"][:, 0].contiguous(), "target": RING["target"]}


def make_case(metric, function, rows, ordered=False, label="", **options):
    first = next(iter(rows))

    def make_invalid(batch):
        return {**batch, first: batch[first] * torch.inf}

    def make_worse(batch):
        """Noise throughout, and more in the rows that either split holds out, which widens the gap too."""
        noise = torch.from_numpy(np.random.default_rng(0).normal(0, 0.6, batch[first].shape))
        noise[np.union1d(make_random_split(N)[1], range(48, N))] *= 4
        return {**batch, first: batch[first] + noise}

    return Case(
        metric, function, rows, make_invalid, options, half=tuple(rows), ordered=ordered, label=label, worse=make_worse
    )


SPATIAL = {"rows": MAP, "label": "spatial", "manifold": "spatial"}
CASES = [
    make_case(tcm.ReconstructionError, F.reconstruction_error, RING),
    make_case(tcm.ReconstructionError, F.reconstruction_error, **SPATIAL, key="error"),
    make_case(tcm.AlignmentMetrics, F.alignment_metrics, RING, ordered=True),
    make_case(tcm.AlignmentMetrics, F.alignment_metrics, GAPPED, ordered=True, label="gaps", nan_policy="omit"),
    make_case(tcm.CircularCorrelation, F.circular_correlation, ANGLES),
    make_case(tcm.CircularStructure, F.circular_structure, RING),
    make_case(tcm.ProcrustesDisparity, F.procrustes_disparity, MAP),
    make_case(tcm.EmbeddingQuality, F.embedding_quality, RING, ordered=True, split="random"),
    make_case(tcm.DecodingAccuracy, F.decoding_accuracy, **SPATIAL, ordered=True, split="block"),
    make_case(tcm.DecodingAccuracy, F.decoding_accuracy, RING, ordered=True, label="knn", decoder="knn"),
    make_case(tcm.ManifoldReconstructionScore, F.manifold_reconstruction_score, RING, ordered=True),
]
