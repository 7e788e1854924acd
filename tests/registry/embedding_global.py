import torch_corrmetrics as tcm
from tests.registry.embedding import make_case
from torch_corrmetrics import functional as F

CASES = [
    make_case(tcm.Stress, F.stress),
    make_case(tcm.Stress, F.stress, label="scaled", normalized=False, optimal_scale=True, metric="manhattan"),
    make_case(tcm.ShepardCorrelation, F.shepard_correlation),
    make_case(tcm.ShepardCorrelation, F.shepard_correlation, label="pearson", method="pearson", metric="cosine"),
    make_case(tcm.GeodesicDistanceCorrelation, F.geodesic_distance_correlation, k=3),
    make_case(tcm.ManifoldPreservationScore, F.manifold_preservation_score, k=3),
]
