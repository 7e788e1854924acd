"""The correspondence metrics beside the unchecked code in `correspondence_peers`.

On the CPU a peer runs in NumPy or in torch, whichever is faster. Beside a class or the evaluator it updates a
`torchmetrics.MeanMetric`, as it must to run on several ranks. The evaluator's peer computes eight scores, so one update
of it counts as eight calls.
"""

import timeit
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchmetrics import MeanMetric, Metric

import torch_corrmetrics as tcm
from benchmarks import blocked, correspondence_peers as peers
from benchmarks.common import get_function
from benchmarks.data import Sampler
from benchmarks.harness import Case
from torch_corrmetrics import functional as F

type Inputs = dict[str, Any]


class Entry(NamedTuple):
    """A metric with the names of its inputs, its peer, its options, and a suffix for the names of its cases."""

    metric_class: type[Metric]
    input_names: Sequence[str]
    peer: Callable[[Any], Any]
    options: dict[str, Any] | None = None
    suffix: str = ""


TOLERANCE = 2e-4  # the peers compute in float32, which moves some errors across a threshold
TRUTH = ("dist_a", "corr_a", "corr_b")
MAP = ("p2p21", *TRUTH)
# These metrics need no diameter, so the check for NaN is our only reason to read all of `dist_a`.
UNCHECKED = {"options": {"validate_args": False}, "suffix": " unchecked"}
ENTRIES = [
    Entry(tcm.GeodesicError, MAP, peers.compute_geodesic_error),
    Entry(tcm.EuclideanError, ("p2p21", "shape_a", "corr_a", "corr_b"), peers.compute_euclidean_error),
    Entry(tcm.PartialGeodesicError, (*MAP, "mask_a"), peers.compute_partial_error, **UNCHECKED),
    Entry(tcm.PCK, MAP, peers.compute_pck),
    Entry(tcm.PCKCurve, MAP, peers.compute_pck_curve),
    Entry(tcm.PCKAUC, MAP, peers.compute_pck_auc),
    Entry(tcm.OverlapPCKAUC, (*MAP, "overlap_ba"), peers.compute_overlap_pck_auc),
    Entry(tcm.OverlapIoU, ("overlap_ab", "mask_a"), peers.compute_overlap_iou),
    Entry(tcm.Coverage, ("p2p21", "shape_a"), peers.compute_coverage),
    Entry(tcm.CoverageCount, ("p2p21", "shape_a"), peers.compute_coverage_count),
    Entry(tcm.DirichletEnergy, ("p2p21", "shape_a", "shape_b"), peers.compute_dirichlet_energy),
    Entry(tcm.EdgeDistortion, ("p2p21", "dist_a", "shape_b"), peers.compute_edge_distortion, **UNCHECKED),
    Entry(tcm.BijectivityError, ("p2p21", "p2p12", "dist_a"), peers.compute_bijectivity_error),
    Entry(tcm.FunctionalMapResiduals, ("fmap12", "fmap21", "evals_a", "evals_b"), peers.compute_residuals),
    Entry(tcm.GeodesicError, (*MAP, "corr_a_sym"), peers.compute_symmetric_error, {"symmetry": "point"}, " symmetric"),
    Entry(
        tcm.CorrespondenceEvaluator,
        (*MAP, "shape_a", "shape_b", "mask_a", "overlap_ab"),
        peers.compute_evaluator_scores,
    ),
]
SOFT_ENTRIES = [
    Entry(tcm.SoftGeodesicError, ("soft_perm_ba", *TRUTH), peers.compute_soft_error_from_matrix),
    Entry(
        tcm.SoftGeodesicError,
        ("feat_a", "feat_b", *TRUTH),
        peers.compute_soft_error_from_features,
        suffix=" from features",
    ),
]


def generate_targets(device: torch.device) -> Iterator[Case]:
    """The GPU targets are in the area `gpu`."""
    if device.type != "cpu":
        return
    inputs = make_inputs(50, 100, device)
    for width in (256, 768, 3072):
        soft_inputs = make_smooth_features(inputs, width) | select_inputs(inputs, TRUTH)
        yield Case(
            f"soft_geodesic_error, 5,000 vertices, features of width {width:,}",
            partial(F.soft_geodesic_error, **soft_inputs),
            partial(blocked.compute_soft_error, **{name: value.numpy() for name, value in soft_inputs.items()}),
            "blocked NumPy",
            min_ratio=1,
            aim="3×",
        )


def generate_sweep(device: torch.device, sampler: Sampler) -> Iterator[Case]:
    def draw_inputs(rows: int, columns: int, **options: Any) -> Inputs:
        return make_inputs(sampler.draw_size(rows), columns, device, sampler.draw_seed(), **options)

    yield make_class_case(ENTRIES[0], draw_inputs(4, 5), device, update_count=2000)
    for inputs, update_count in ((draw_inputs(10, 20, is_soft=True), 20), (draw_inputs(50, 100, is_soft=True), 3)):
        for entry in ENTRIES + SOFT_ENTRIES:
            yield make_function_case(entry, inputs, device)
            yield make_class_case(entry, inputs, device, 1 if entry in SOFT_ENTRIES else update_count)
        yield from generate_helper_cases(inputs, device)
    inputs = draw_inputs(90, 120)
    for entry in ENTRIES:
        yield make_function_case(entry, inputs, device)
    inputs = draw_inputs(50, 100, batch_size=64)
    for entry in ENTRIES:
        for case in (make_function_case(entry, inputs, device), make_class_case(entry, inputs, device, update_count=2)):
            if entry.metric_class is tcm.FunctionalMapResiduals:
                case.min_ratio = 0  # float64 products beside the peer's float32; a kernel would save under 50 ms
            yield case

    inputs = draw_inputs(25, 40, batch_size=64)
    inputs["dist_a"] = inputs["dist_a"].repeat(64, 1, 1)
    entry = Entry(tcm.GeodesicError, MAP, peers.compute_error_with_matrix_per_pair, suffix=" with a matrix per pair")
    yield make_function_case(entry, inputs, device)

    inputs = draw_inputs(10, 20, is_soft=True)
    inputs |= {name: inputs[name].repeat(64, 1, 1) for name in ("soft_perm_ba", "dist_a")}
    entry = SOFT_ENTRIES[0]._replace(peer=peers.compute_soft_error_with_matrix_per_pair, suffix=" of 64 pairs")
    yield make_function_case(entry, inputs, device)


def generate_helper_cases(inputs: Inputs, device: torch.device) -> Iterator[Case]:
    features = (inputs["feat_a"], inputs["feat_b"])
    for name, ours, peer, tolerance in (
        ("nearest_map", partial(F.nearest_map, *features), peers.compute_nearest_map, None),
        ("point_map", partial(F.point_map, inputs["fmap12"], *features), peers.compute_point_map, None),
        ("point_errors", partial(F.point_errors, **select_inputs(inputs, MAP)), peers.compute_point_errors, 1e-6),
    ):
        yield Case(f"{name}, {describe_inputs(inputs)}", ours, *bind_fastest_peer(peer, inputs, device), tolerance)


def make_function_case(entry: Entry, inputs: Inputs, device: torch.device) -> Case:
    is_evaluator = entry.metric_class is tcm.CorrespondenceEvaluator
    function = F.evaluate_correspondence if is_evaluator else get_function(entry.metric_class)
    ours = partial(function, **select_inputs(inputs, entry.input_names), **entry.options or {})
    peer, library = bind_fastest_peer(entry.peer, inputs, device)
    name = f"{function.__name__}{entry.suffix}, {describe_inputs(inputs)}"
    return Case(name, ours, peer, library, TOLERANCE, call_count=8 if is_evaluator else 1)


def make_class_case(entry: Entry, inputs: Inputs, device: torch.device, update_count: int) -> Case:
    metric = entry.metric_class(**entry.options or {}).to(device)
    score_count = 8 if entry.metric_class is tcm.CorrespondenceEvaluator else 1
    means = [MeanMetric(nan_strategy="disable").to(device) for _ in range(score_count)]
    peer, library = bind_fastest_peer(entry.peer, inputs, device)
    return Case(
        f"{entry.metric_class.__name__}{entry.suffix}, {update_count:,} × {describe_inputs(inputs)}",
        partial(run_epoch, metric, select_inputs(inputs, entry.input_names), update_count),
        partial(run_peer_epoch, means, peer, update_count),
        f"{library}, MeanMetric",
        TOLERANCE,
        call_count=(update_count + 1) * score_count,
    )


def bind_fastest_peer(
    peer: Callable[[Any], Any], inputs: Inputs, device: torch.device
) -> tuple[Callable[[], Any], str]:
    """Return the peer bound to its inputs in the faster library, and that library's name."""
    libraries = [np, torch] if device.type == "cpu" else [torch]
    calls = {library.__name__: partial(peer, peers.convert_inputs(inputs, library)) for library in libraries}
    fastest_name = min(calls, key=lambda name: min(timeit.repeat(calls[name], number=1, repeat=2)))
    return calls[fastest_name], fastest_name


def run_epoch(metric: Metric, inputs: Inputs, update_count: int) -> Any:
    metric.reset()
    for _ in range(update_count):
        metric.update(**inputs)
    return metric.compute()


def run_peer_epoch(means: Sequence[MeanMetric], peer: Callable[[], Any], update_count: int) -> Any:
    """Average each scalar score with a `MeanMetric`. Curves and residuals are arrays, which are summed directly."""
    for mean in means:
        mean.reset()
    arrays = []
    for _ in range(update_count):
        scores = peer()
        if getattr(scores, "ndim", 0):
            arrays.append(scores)
            continue
        for mean, score in zip(means, scores if isinstance(scores, list) else [scores], strict=True):
            mean.update(score if isinstance(score, Tensor) else float(score))
    return sum(arrays) / update_count if arrays else [mean.compute() for mean in means]


def make_inputs(
    rows: int, columns: int, device: torch.device, seed: int = 0, batch_size: int | None = None, is_soft: bool = False
) -> Inputs:
    """Return a wavy sheet with its float32 distance matrix, and random predictions for it."""
    generator = torch.Generator().manual_seed(seed)
    vertex_count = rows * columns
    x = torch.arange(vertex_count) // columns
    y = torch.arange(vertex_count) % columns
    vertices = torch.stack([x, y, 3 * (x / 7).sin()], 1) + 0.3 * torch.rand(vertex_count, 3, generator=generator)
    corners = ((x < rows - 1) & (y < columns - 1)).nonzero()
    faces = torch.cat([corners + torch.tensor(face) for face in ([0, columns, 1], [1, columns, columns + 1])])
    shape = tcm.Shape(vertices, faces).to(device)

    batch_shape = (batch_size,) if batch_size else ()
    basis_size = min(vertex_count // 4, 100)
    inputs = {"mask_a": torch.rand(vertex_count, generator=generator)}
    for name in ("p2p21", "p2p12"):
        inputs[name] = torch.randint(vertex_count, (*batch_shape, vertex_count), generator=generator)
    for name in ("corr_a", "corr_b", "corr_a_sym"):
        inputs[name] = torch.randperm(vertex_count, generator=generator)[: 9 * vertex_count // 10]
    for name in ("overlap_ab", "overlap_ba"):
        inputs[name] = torch.rand(*batch_shape, vertex_count, generator=generator)
    for name in ("fmap12", "fmap21"):
        inputs[name] = torch.rand(*batch_shape, basis_size, basis_size, generator=generator)
    for name in ("evals_a", "evals_b"):
        inputs[name] = torch.rand(basis_size, generator=generator)
    if is_soft:
        inputs["feat_a"] = torch.randn(vertex_count, 128, generator=generator)
        inputs["feat_b"] = torch.randn(vertex_count, 128, generator=generator)
        inputs["soft_perm_ba"] = torch.randn(vertex_count, vertex_count, generator=generator).softmax(1)
    inputs = {name: value.to(device) for name, value in inputs.items()}
    return inputs | {"shape_a": shape, "shape_b": shape, "dist_a": shape.distance_matrix().float()}


def make_smooth_features(inputs: Inputs, width: int) -> Inputs:
    """Return features that vary smoothly over A, and noisy copies on B, like those of a trained network."""
    generator = torch.Generator().manual_seed(0)
    frequencies = torch.randn(3, width, generator=generator) / 15
    phases = 7 * torch.rand(width, generator=generator)
    feat_a = (inputs["shape_a"].vertices @ frequencies + phases).cos()
    feat_b = 0.3 * torch.randn(len(feat_a), width, generator=generator)
    feat_b[inputs["corr_b"]] += feat_a[inputs["corr_a"]]
    return {"feat_a": feat_a, "feat_b": feat_b}


def select_inputs(inputs: Inputs, names: Sequence[str]) -> Inputs:
    return {name: inputs[name] for name in names}


def describe_inputs(inputs: Inputs) -> str:
    *batch_shape, vertex_count = inputs["p2p21"].shape
    return f"{batch_shape[0]} pairs of {vertex_count:,} vertices" if batch_shape else f"{vertex_count:,} vertices"
