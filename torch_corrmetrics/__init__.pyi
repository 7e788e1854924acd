"""The one list of exports. `functional`, the command's metrics and the reference pages all follow from it."""

from . import functional as functional, plot as plot
from ._metric.results import (
    UndefinedMetricWarning as UndefinedMetricWarning,
    UndefinedScoreError as UndefinedScoreError,
)
from .correspondence._core.base import CorrespondenceMetric as CorrespondenceMetric
from .correspondence.conformal import (
    ConformalDistortion as ConformalDistortion,
    ConformalDistortionCurve as ConformalDistortionCurve,
    conformal_distortion as conformal_distortion,
    conformal_distortion_curve as conformal_distortion_curve,
)
from .correspondence.coverage import (
    Coverage as Coverage,
    CoverageCount as CoverageCount,
    coverage as coverage,
    coverage_count as coverage_count,
)
from .correspondence.errors import (
    BijectivityError as BijectivityError,
    EuclideanError as EuclideanError,
    GeodesicError as GeodesicError,
    PartialGeodesicError as PartialGeodesicError,
    bijectivity_error as bijectivity_error,
    euclidean_error as euclidean_error,
    geodesic_error as geodesic_error,
    partial_geodesic_error as partial_geodesic_error,
    point_errors as point_errors,
)
from .correspondence.evaluator import (
    CorrespondenceEvaluator as CorrespondenceEvaluator,
    evaluate_correspondence as evaluate_correspondence,
)
from .correspondence.functional_maps import (
    FunctionalMapResiduals as FunctionalMapResiduals,
    functional_map_residuals as functional_map_residuals,
)
from .correspondence.matching import (
    nearest_map as nearest_map,
    point_map as point_map,
    snap_to_vertices as snap_to_vertices,
)
from .correspondence.overlap import (
    OverlapIoU as OverlapIoU,
    OverlapPCKAUC as OverlapPCKAUC,
    overlap_iou as overlap_iou,
    overlap_pck_auc as overlap_pck_auc,
)
from .correspondence.pck import (
    PCK as PCK,
    PCKAUC as PCKAUC,
    PCKCurve as PCKCurve,
    pck as pck,
    pck_auc as pck_auc,
    pck_curve as pck_curve,
)
from .correspondence.smoothness import (
    DirichletEnergy as DirichletEnergy,
    EdgeDistortion as EdgeDistortion,
    dirichlet_energy as dirichlet_energy,
    edge_distortion as edge_distortion,
)
from .correspondence.soft import SoftGeodesicError as SoftGeodesicError, soft_geodesic_error as soft_geodesic_error
from .embedding._core.base import EmbeddingMetric as EmbeddingMetric
from .embedding._core.per_sample import PerSampleMetric as PerSampleMetric
from .embedding.bras import BRAS as BRAS, bras as bras
from .embedding.class_aware import (
    ClassAwareContinuity as ClassAwareContinuity,
    ClassAwareTrustworthiness as ClassAwareTrustworthiness,
    class_aware_continuity as class_aware_continuity,
    class_aware_trustworthiness as class_aware_trustworthiness,
)
from .embedding.co_ranking import (
    RNXAUC as RNXAUC,
    CoRankingCurve as CoRankingCurve,
    co_ranking_curve as co_ranking_curve,
    rnx_auc as rnx_auc,
)
from .embedding.comparison import compare_embeddings as compare_embeddings
from .embedding.connectivity import GraphConnectivity as GraphConnectivity, graph_connectivity as graph_connectivity
from .embedding.consistency import LinearConsistency as LinearConsistency, linear_consistency as linear_consistency
from .embedding.density import DensityDivergence as DensityDivergence, density_divergence as density_divergence
from .embedding.dimension import IntrinsicDimension as IntrinsicDimension, intrinsic_dimension as intrinsic_dimension
from .embedding.distances import (
    ShepardCorrelation as ShepardCorrelation,
    Stress as Stress,
    distance_matrix as distance_matrix,
    shepard_correlation as shepard_correlation,
    stress as stress,
)
from .embedding.evaluator import EmbeddingEvaluator as EmbeddingEvaluator, evaluate_embedding as evaluate_embedding
from .embedding.geodesic import (
    GeodesicDistanceCorrelation as GeodesicDistanceCorrelation,
    geodesic_distance_correlation as geodesic_distance_correlation,
)
from .embedding.kbet import KBET as KBET, kbet as kbet
from .embedding.kernel_alignment import CKA as CKA, cka as cka
from .embedding.lisi import CLISI as CLISI, ILISI as ILISI, clisi as clisi, ilisi as ilisi
from .embedding.local_global import (
    LocalGlobalQuality as LocalGlobalQuality,
    local_global_quality as local_global_quality,
)
from .embedding.nearest import nearest_neighbors as nearest_neighbors
from .embedding.neighborhoods import (
    LCMC as LCMC,
    Continuity as Continuity,
    KNNPreservation as KNNPreservation,
    MeanRelativeRankError as MeanRelativeRankError,
    NeighborhoodHit as NeighborhoodHit,
    Trustworthiness as Trustworthiness,
    continuity as continuity,
    knn_preservation as knn_preservation,
    lcmc as lcmc,
    mean_relative_rank_error as mean_relative_rank_error,
    neighborhood_hit as neighborhood_hit,
    trustworthiness as trustworthiness,
)
from .embedding.preservation import (
    ManifoldPreservationScore as ManifoldPreservationScore,
    manifold_preservation_score as manifold_preservation_score,
)
from .embedding.retrieval import RetrievalAccuracy as RetrievalAccuracy, retrieval_accuracy as retrieval_accuracy
from .embedding.separation import (
    DistanceConsistency as DistanceConsistency,
    KNNAccuracy as KNNAccuracy,
    Silhouette as Silhouette,
    distance_consistency as distance_consistency,
    knn_accuracy as knn_accuracy,
    silhouette as silhouette,
)
from .embedding.spectrum import (
    EffectiveRank as EffectiveRank,
    ParticipationRatio as ParticipationRatio,
    effective_rank as effective_rank,
    participation_ratio as participation_ratio,
)
from .embedding.uniformity import Uniformity as Uniformity, uniformity as uniformity
from .geometry import Shape as Shape
from .io.indices import load_indices as load_indices
from .precompile import compile_kernels as compile_kernels
from .reconstruction._core.base import ReconstructionMetric as ReconstructionMetric
from .reconstruction.angles import (
    circular_diff as circular_diff,
    circular_distance as circular_distance,
    embedding_angles as embedding_angles,
)
from .reconstruction.circular import (
    CircularCorrelation as CircularCorrelation,
    circular_alignment as circular_alignment,
    circular_correlation as circular_correlation,
)
from .reconstruction.decoding import (
    DecodingAccuracy as DecodingAccuracy,
    decoding_accuracy as decoding_accuracy,
    fit_decoder as fit_decoder,
)
from .reconstruction.errors import (
    AlignmentMetrics as AlignmentMetrics,
    EmbeddingQuality as EmbeddingQuality,
    ReconstructionError as ReconstructionError,
    alignment_metrics as alignment_metrics,
    embedding_quality as embedding_quality,
    reconstruction_error as reconstruction_error,
)
from .reconstruction.overall import (
    ManifoldReconstructionScore as ManifoldReconstructionScore,
    manifold_reconstruction_score as manifold_reconstruction_score,
)
from .reconstruction.spatial import (
    ProcrustesDisparity as ProcrustesDisparity,
    procrustes as procrustes,
    procrustes_disparity as procrustes_disparity,
)
from .reconstruction.structure import CircularStructure as CircularStructure, circular_structure as circular_structure
