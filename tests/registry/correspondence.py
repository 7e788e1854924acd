import torch

import torch_corrmetrics as cm
from tests.correspondence.generated import add_predictions, make_random_pair
from tests.registry.case import Case
from torch_corrmetrics import functional

PAIR_COUNT = 7
MESHES = [
    add_predictions(make_random_pair(seed, (3 + seed % 3, 4), (4, 3 + seed % 2)), seed) for seed in range(PAIR_COUNT)
]
EQUAL_SIZES = [add_predictions(make_random_pair(seed), seed) for seed in range(PAIR_COUNT)]
TRUTH = ("corr_a", "corr_b")
HALF = ("dist_a", "soft_perm_ba", "feat_a", "feat_b", "overlap_ab", "overlap_ba", "fmap12", "fmap21", "evals_a")


def spoil(batch):
    """Make the last pair's prediction invalid."""
    name, values = next(iter(batch.items()))
    invalid = torch.full_like(values[-1], torch.nan if values[-1].is_floating_point() else 1000)
    return {**batch, name: [*values[:-1], invalid]}


def worse(batch):
    """Predictions that are worse than the random ones: unmatched maps, inverted overlaps and inflated fmaps."""
    changes = {}
    if "p2p21" in batch:
        changes["p2p21"] = [torch.full_like(array, -1) for array in batch["p2p21"]]
    if "barycentric_ba" in batch:
        changes["barycentric_ba"] = [torch.full_like(rows, -1) for rows in batch["barycentric_ba"]]
    if "points_ba" in batch:
        changes["points_ba"] = batch["points_ba"] + 10
    if "fmap12" in batch:
        changes["fmap12"] = 3 * batch["fmap12"]
    if "overlap_ab" in batch:
        changes["overlap_ab"] = [(array <= 0.5).double() for array in batch["mask_a"]]
    return batch | changes


def map_to_farthest(batch):
    """Return a map, hard and soft, that sends each ground-truth vertex to the vertex farthest from its match."""
    maps = torch.zeros(PAIR_COUNT, 16, dtype=torch.int64)
    for p2p21, dist_a, corr_a, corr_b in zip(maps, batch["dist_a"], batch["corr_a"], batch["corr_b"], strict=True):
        p2p21[corr_b] = dist_a[corr_a].argmax(1)
    return batch | {"p2p21": maps, "soft_perm_ba": torch.eye(20)[maps]}


def find_farthest_vertices(batch):
    """Return each pair's vertex of A that is farthest from the ground truth on average."""
    pairs = zip(batch["dist_a"], batch["corr_a"], strict=True)
    return [dist_a[corr_a].mean(0).argmax() for dist_a, corr_a in pairs]


def move_features_to_farthest(batch):
    pairs = zip(batch["feat_a"], batch["feat_b"], find_farthest_vertices(batch), strict=True)
    return batch | {"feat_b": [feat_a[vertex].expand_as(feat_b) for feat_a, feat_b, vertex in pairs]}


def move_spectra_to_farthest(batch):
    images = batch["evecs_a"][:, :, :4] @ batch["fmap12"].mT
    farthest_images = images[torch.arange(PAIR_COUNT), torch.stack(find_farthest_vertices(batch))]
    return batch | {"evecs_b": farthest_images.unsqueeze(1).expand(-1, 16, -1)}


def make_zigzag_map(batch):
    """A map that sends neighbours to opposite corners."""
    sizes = [len(array) for array in batch["dist_a"]] if "dist_a" in batch else [len(v) for v, _ in batch["shape_a"]]
    indices = [torch.arange(len(array)) for array in batch["p2p21"]]
    widths = [int(faces[0, 1]) for _, faces in batch["shape_b"]]
    maps = [(i // width + i % width) % 2 * (n - 1) for i, width, n in zip(indices, widths, sizes, strict=True)]
    return batch | {"p2p21": maps}


def collapse_map(batch):
    """Return a map to one vertex, which collapses every face and has the least coverage."""
    return batch | {"p2p21": [torch.zeros_like(p2p21) for p2p21 in batch["p2p21"]]}


def case(metric, function, *names, stacked=True, label="", worse=worse, **options):
    """A stack of pairs of one size, or a list of pairs whose sizes differ."""
    rows = {name: [pair[name] for pair in (EQUAL_SIZES if stacked else MESHES)] for name in names}
    if stacked:
        rows = {name: values if "shape" in name else torch.stack(values) for name, values in rows.items()}
    return Case(metric, function, rows, spoil, options, half=HALF, label=label, worse=worse)


CASES = [
    case(cm.GeodesicError, functional.geodesic_error, "p2p21", "dist_a", *TRUTH),
    case(
        cm.GeodesicError,
        functional.geodesic_error,
        *("p2p21", "shape_a", *TRUTH),
        stacked=False,
        label="meshes",
        normalize="sqrt_area",
        average="point",
    ),
    case(cm.EuclideanError, functional.euclidean_error, "p2p21", "shape_a", *TRUTH, average="none"),
    case(
        cm.PartialGeodesicError, functional.partial_geodesic_error, "p2p21", "dist_a", "mask_a", *TRUTH, stacked=False
    ),
    case(cm.SoftGeodesicError, functional.soft_geodesic_error, "soft_perm_ba", "dist_a", *TRUTH, worse=map_to_farthest),
    case(
        cm.SoftGeodesicError,
        functional.soft_geodesic_error,
        "feat_a",
        "feat_b",
        "dist_a",
        *TRUTH,
        label="features",
        worse=map_to_farthest,
    ),
    case(
        cm.GeodesicError,
        functional.geodesic_error,
        *("p2p21", "dist_a", "corr_a_sym", "scale_a", *TRUTH),
        label="mirrored",
        symmetry="pair",
        normalize="given",
    ),
    case(cm.PCK, functional.pck, "p2p21", "dist_a", *TRUTH, threshold=0.3),
    case(cm.PCKCurve, functional.pck_curve, "p2p21", "dist_a", "mask_a", *TRUTH, t_max=0.6, n_steps=7),
    case(cm.PCKAUC, functional.pck_auc, "p2p21", "dist_a", *TRUTH, t_max=0.6, missing="ignore", worse=map_to_farthest),
    case(cm.OverlapPCKAUC, functional.overlap_pck_auc, "p2p21", "dist_a", "overlap_ba", *TRUTH, t_max=0.6),
    case(cm.OverlapIoU, functional.overlap_iou, "overlap_ab", "mask_a", "overlap_ba", "mask_b", side="both"),
    case(cm.Coverage, functional.coverage, "p2p21", "shape_a", stacked=False),
    case(cm.CoverageCount, functional.coverage_count, "p2p21", "dist_a"),
    case(
        cm.DirichletEnergy,
        functional.dirichlet_energy,
        "p2p21",
        "shape_a",
        "shape_b",
        stacked=False,
        worse=make_zigzag_map,
    ),
    case(
        cm.EdgeDistortion,
        functional.edge_distortion,
        "p2p21",
        "dist_a",
        "shape_b",
        stacked=False,
        worse=make_zigzag_map,
    ),
    case(cm.BijectivityError, functional.bijectivity_error, "p2p21", "p2p12", "dist_a"),
    case(
        cm.ConformalDistortion,
        functional.conformal_distortion,
        "p2p21",
        "shape_a",
        "shape_b",
        stacked=False,
        worse=collapse_map,
    ),
    case(
        cm.ConformalDistortionCurve,
        functional.conformal_distortion_curve,
        "p2p21",
        "shape_a",
        "shape_b",
        worse=collapse_map,
        n_steps=7,
    ),
    case(
        cm.DirichletEnergy,
        functional.dirichlet_energy,
        "p2p21",
        "shape_a",
        "shape_b",
        stacked=False,
        label="area",
        worse=make_zigzag_map,
        normalize="area",
    ),
    case(
        cm.GeodesicError,
        functional.geodesic_error,
        "barycentric_ba",
        "shape_a",
        *TRUTH,
        stacked=False,
        label="barycentric",
    ),
    case(cm.EuclideanError, functional.euclidean_error, "points_ba", "shape_a", *TRUTH, label="points"),
    case(
        cm.CorrespondenceEvaluator,
        functional.evaluate_correspondence,
        *("feat_a", "feat_b", "dist_a", "category", *TRUTH),
        stacked=False,
        label="features-by-category",
        worse=move_features_to_farthest,
        categories=["even", "odd"],
    ),
    case(
        cm.CorrespondenceEvaluator,
        functional.evaluate_correspondence,
        *("fmap12", "evecs_a", "evecs_b", "dist_a", *TRUTH),
        label="fmap",
        worse=move_spectra_to_farthest,
        metrics=[cm.GeodesicError(), cm.CoverageCount()],
        map_from="fmap",
    ),
    case(cm.FunctionalMapResiduals, functional.functional_map_residuals, "fmap12", "fmap21", "evals_a", "evals_b"),
    case(
        cm.CorrespondenceEvaluator,
        functional.evaluate_correspondence,
        *("p2p21", "shape_a", "shape_b", "feat_a", "feat_b", "overlap_ab", "mask_a", *TRUTH),
        stacked=False,
        worse=lambda batch: worse(batch) | {"p2p21": batch["p2p21"]},
    ),
]
