"""The reconstruction metrics and their helpers, beside driada's."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import cross_val_predict
from sklearn.neighbors import KNeighborsRegressor
from torchmetrics import Metric

import torch_corrmetrics as tcm
from benchmarks.common import get_function, load_driada
from benchmarks.data import Sampler
from benchmarks.harness import Case
from torch_corrmetrics import functional as F

DECODING_KEYS = ("train_error", "test_error", "generalization_gap", "test_r2")  # those that driada also returns


class Entry(NamedTuple):
    """One of our functions beside driada's.

    Attributes:
        name: the prefix of the names of its cases.
        function: ours, with its options.
        peer: driada's.
        input_names: keys of `make_recording`.
        is_same_definition: whether the values must agree.
        is_peer_trivial: whether the peer is a few lines of NumPy, or one SVD.
        create_metric: the class with the same options, if there is one.
    """

    name: str
    function: Callable[..., Any]
    peer: Callable[..., Any] | None
    input_names: Sequence[str] = ()
    is_same_definition: bool = False
    is_peer_trivial: bool = False
    create_metric: Callable[[], Metric] | None = None


def generate_targets(device: torch.device) -> Iterator[Case]:
    recording = make_recording(1_000_000, width=1)
    entry = Entry("circular_alignment", F.circular_alignment, load_driada().find_optimal_circular_alignment)
    yield make_case(entry, "1M", [recording["angle"], recording["estimate"]], device, min_ratio=30, aim="100×")
    # At 1,000 rows a GPU's launches take longer than the arithmetic, so that size is the CPU's alone.
    for row_count in (100_000, 1000) if device.type == "cpu" else (100_000,):
        recording = make_recording(row_count)
        for entry in (*generate_helper_entries(), *generate_metric_entries()):
            min_ratio = None if row_count == 1000 or entry.is_peer_trivial else 3
            arrays = [recording[name] for name in entry.input_names]
            yield make_case(entry, f"{row_count:,}", arrays, device, min_ratio=min_ratio)
        yield from generate_other_peer_cases(recording, device)
    # Nothing is quadratic: a pass over all pairs of a million samples would take minutes.
    recording = make_recording(1_000_000)
    for entry in (*generate_helper_entries(), *generate_metric_entries(split="blocked_folds")):
        arrays = [recording[name] for name in entry.input_names]
        yield make_case(entry._replace(peer=None), "1M, no peer", arrays, device, max_seconds=5)


def generate_sweep(device: torch.device, sampler: Sampler) -> Iterator[Case]:
    for typical_size in (300, 10_000, 200_000) if device.type == "cpu" else (10_000, 300_000, 3_000_000):
        row_count = sampler.draw_size(typical_size)
        recording = make_recording(row_count, seed=sampler.draw_seed())
        batch_size = max(row_count // 10, 1000)
        for entry in generate_metric_entries():
            # On this many samples driada's grid search takes 10 s, and its structure metric is quadratic.
            if typical_size > 10_000 and "circular" in entry.name and not entry.is_same_definition:
                entry = entry._replace(peer=None)
            arrays = [recording[name] for name in entry.input_names]
            function_case = make_case(entry, f"{row_count:,}, function", arrays, device)
            yield function_case
            epoch = partial(run_epoch, entry.create_metric().to(device), batch_size)
            class_case = make_case(entry._replace(function=epoch), f"{row_count:,}, class", arrays, device)
            class_case.peer = function_case.peer  # the same object, so that a slow peer is timed once
            class_case.call_count = math.ceil(row_count / batch_size) + 1
            yield class_case
    yield from generate_hard_input_cases(device, sampler)


def generate_helper_entries() -> Iterator[Entry]:
    driada = load_driada()
    yield Entry("circular_distance", F.circular_distance, driada.circular_distance, ("angle", "estimate"), True, True)
    yield Entry("circular_diff", F.circular_diff, driada.circular_diff, ("angle",), True, True)
    for center in ("mean", "fit"):
        function = partial(F.embedding_angles, center=center)
        peer = driada.extract_angles_from_embedding
        yield Entry(f"embedding_angles, {center}", function, peer, ("ring",), center == "mean", is_peer_trivial=True)
    peer = driada.find_optimal_circular_alignment
    yield Entry("circular_alignment", F.circular_alignment, peer, ("angle", "estimate"))
    yield Entry("procrustes", F.procrustes, driada.procrustes_analysis, ("position", "map"), is_peer_trivial=True)
    yield Entry("fit_decoder", F.fit_decoder, driada.train_simple_decoder, ("rates", "angle"))


def generate_metric_entries(split: str = "random") -> Iterator[Entry]:
    """driada holds out one random subset, so by default ours does too."""

    def make_entry(
        metric_class: type[Metric], peer: Callable[..., Any], input_names: Sequence[str], **options: Any
    ) -> Entry:
        function = get_function(metric_class)
        return Entry(
            name=", ".join([function.__name__, *options.values()]),
            function=partial(function, **options),
            peer=peer,
            input_names=input_names,
            is_same_definition=metric_class in (tcm.CircularCorrelation, tcm.DecodingAccuracy),
            is_peer_trivial=metric_class in (tcm.CircularCorrelation, tcm.ProcrustesDisparity),
            create_metric=partial(metric_class, **options),
        )

    driada = load_driada()
    yield make_entry(tcm.CircularCorrelation, driada.compute_circular_correlation, ("estimate", "angle"))
    yield make_entry(tcm.CircularStructure, driada.circular_structure_preservation, ("ring", "angle"))
    yield make_entry(tcm.ProcrustesDisparity, driada.procrustes_analysis, ("map", "position"))
    for manifold, embedding, target in (("circular", "ring", "angle"), ("spatial", "map", "position")):
        for metric_class, peer, source, options in (
            (tcm.ReconstructionError, driada.compute_reconstruction_error, embedding, {}),
            (tcm.AlignmentMetrics, driada.compute_embedding_alignment_metrics, embedding, {}),
            (tcm.EmbeddingQuality, driada.compute_embedding_quality, embedding, {"split": split}),
            (tcm.DecodingAccuracy, driada.compute_decoding_accuracy, "rates", {"split": split}),
            (tcm.ManifoldReconstructionScore, driada.manifold_reconstruction_score, embedding, {"split": split}),
        ):
            bound_peer = partial(peer, manifold_type=manifold)
            yield make_entry(metric_class, bound_peer, (source, target), manifold=manifold, **options)


def generate_other_peer_cases(recording: dict[str, np.ndarray], device: torch.device) -> Iterator[Case]:
    tensors = {name: torch.as_tensor(array, device=device) for name, array in recording.items()}
    label = f"{len(recording['ring']):,}"
    ours = partial(F.embedding_angles, tensors["ring"])
    yield Case(f"embedding_angles, auto, {label}", ours, partial(compute_angles_with_numpy, recording["ring"]), "NumPy")
    ours = partial(F.decoding_accuracy, tensors["rates"], tensors["position"], manifold="spatial", key="test_error")
    peer = partial(cross_validate_with_sklearn, recording["rates"], recording["position"])
    yield Case(f"decoding_accuracy, blocked folds, {label}", ours, peer, "scikit-learn")
    for name, rows in (("map", slice(None)), ("rates", slice(20_000))):
        features = recording[name][rows]
        ours = partial(compute_knn_errors, tensors[name][rows], tensors["position"][rows])
        peer = partial(compute_knn_errors_with_sklearn, features, recording["position"][rows])
        yield Case(f"kNN decoder, {len(features):,}×{features.shape[1]}", ours, peer, "scikit-learn")


def generate_hard_input_cases(device: torch.device, sampler: Sampler) -> Iterator[Case]:
    driada = load_driada()
    rng = np.random.default_rng(sampler.draw_seed())
    recording = make_recording(sampler.draw_size(10_000), seed=sampler.draw_seed())
    ring = recording["ring"]
    angle = recording["angle"]
    rates = recording["rates"]
    alignment = Entry("alignment_metrics", F.alignment_metrics, driada.compute_embedding_alignment_metrics)
    structure = Entry("circular_structure", F.circular_structure, driada.circular_structure_preservation)
    for description, arrays in (
        ("float16", [ring.astype(np.float16), angle.astype(np.float16)]),
        ("float32", [ring.astype(np.float32), angle.astype(np.float32)]),
        ("ties", [np.round(5 * ring), np.round(angle * 18 / np.pi) * np.pi / 18]),
        ("random", [rng.normal(size=ring.shape), angle]),
    ):
        yield make_case(alignment, f"{len(ring):,}, {description}", arrays, device)
        yield make_case(structure, f"{len(ring):,}, {description}", arrays, device)
    for k in (1, 200):
        entry = Entry(structure.name, partial(structure.function, k=k), partial(structure.peer, k_neighbors=k))
        yield make_case(entry, f"{len(ring):,}, {k=}", [ring], device)

    wide = make_recording(sampler.draw_size(5000), width=512, seed=sampler.draw_seed())
    wider = make_recording(sampler.draw_size(1000), width=3072, seed=sampler.draw_seed())
    function = partial(F.decoding_accuracy, split="random")
    decoding = Entry("decoding_accuracy", function, driada.compute_decoding_accuracy, is_same_definition=True)
    for description, features, target in (
        ("spike counts", rng.poisson(np.abs(rates)).astype(np.uint8), angle),
        ("constant columns", rates * (np.arange(20) % 4 > 0), angle),
        ("duplicated columns", np.tile(rates, 2), angle),
        ("wide", wide["rates"], wide["angle"]),
        ("more columns than rows", wider["rates"], wider["angle"]),
    ):
        yield make_case(decoding, f"{len(features):,}×{features.shape[1]:,}, {description}", [features, target], device)

    padded_position = np.pad(wide["position"], ((0, 0), (0, 510)))  # driada needs equal widths
    entry = Entry(
        "procrustes_disparity",
        F.procrustes_disparity,
        lambda features, _: driada.procrustes_analysis(padded_position, features),
    )
    yield make_case(entry, f"{len(padded_position):,}×512", [wide["rates"], wide["position"]], device)

    recording = make_recording(sampler.draw_size(40_000), seed=sampler.draw_seed())
    epoch = partial(run_epoch, tcm.ReconstructionError().to(device), 4)
    entry = Entry("ReconstructionError", epoch, driada.compute_reconstruction_error)
    label = f"{len(recording['ring']) // 4:,} updates of 4 rows"
    yield make_case(entry, label, [recording["ring"], recording["angle"]], device)


def make_case(entry: Entry, label: str, arrays: Sequence[np.ndarray], device: torch.device, **targets: Any) -> Case:
    """Both sides get the same NumPy arrays, except that on a GPU ours are already on the device."""
    inputs = arrays if device.type == "cpu" else [torch.as_tensor(array, device=device) for array in arrays]

    def call(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        result = function(*arguments)
        return [result[key] for key in DECODING_KEYS] if entry.name.startswith("decoding_accuracy") else result

    ours = partial(call, entry.function, inputs)
    peer = None if entry.peer is None else partial(call, entry.peer, arrays)
    return Case(f"{entry.name}, {label}", ours, peer, "driada", 1e-6 if entry.is_same_definition else None, **targets)


def make_recording(row_count: int, width: int = 20, seed: int = 0) -> dict[str, np.ndarray]:
    """Return random walks of an angle and a position, noisy 2-D embeddings of each, and `width` firing rates."""
    rng = np.random.default_rng(seed)
    angle = np.cumsum(rng.normal(0, 0.3, row_count)) % (2 * np.pi)
    position = 50 * np.sin(np.cumsum(rng.normal(0, 0.1, (row_count, 2)), axis=0))
    estimate = 1 - angle + rng.normal(0, 0.2, row_count)
    tuning = np.exp(np.cos(angle[:, None] - rng.uniform(0, 2 * np.pi, width)))
    return {
        "angle": angle,
        "estimate": estimate,
        "ring": np.column_stack([np.cos(estimate), np.sin(estimate)]) * rng.normal(1, 0.1, (row_count, 1)),
        "position": position,
        "map": position @ rng.normal(size=(2, 2)) + rng.normal(0, 5, (row_count, 2)),
        "rates": tuning + position @ rng.normal(0, 0.01, (2, width)) + rng.normal(0, 1, (row_count, width)),
    }


def run_epoch(metric: Metric, batch_size: int, *inputs: Any) -> Any:
    metric.reset()
    for start in range(0, len(inputs[0]), batch_size):
        metric.update(*(rows[start : start + batch_size] for rows in inputs))
    return metric.compute()


def compute_angles_with_numpy(points: np.ndarray) -> np.ndarray:
    """Return the angles about the better of the mean and a fitted circle's centre, as `center="auto"` does."""
    distances = np.hypot(*(points - np.median(points, axis=0)).T)
    assert distances.max() <= 10 * np.quantile(distances, 0.95), "outliers would need two more candidates"
    about_mean = np.ascontiguousarray(points.T)
    about_mean -= about_mean.mean(1, keepdims=True)
    squared_radii = np.einsum("ij,ij->j", about_mean, about_mean)
    about_fit = about_mean - np.linalg.solve(about_mean @ about_mean.T, about_mean @ squared_radii / 2)[:, None]
    candidates = (about_fit, about_mean)
    radii = np.stack([np.sqrt(x * x + y * y) for x, y in candidates])
    deviations = np.median(np.abs(radii - np.median(radii, axis=1, keepdims=True)), axis=1)
    x, y = candidates[deviations.argmin()]
    return np.arctan2(y, x)


def cross_validate_with_sklearn(features: np.ndarray, position: np.ndarray) -> float:
    predictions = cross_val_predict(LinearRegression(), features, position, cv=5)
    return np.linalg.norm(predictions - position, axis=1).mean()


def compute_knn_errors(features: torch.Tensor, position: torch.Tensor) -> list[torch.Tensor]:
    result = F.decoding_accuracy(features, position, manifold="spatial", decoder="knn", split="block")
    return [result["train_error"], result["test_error"]]


def compute_knn_errors_with_sklearn(features: np.ndarray, position: np.ndarray) -> list[float]:
    """Return the train and test errors, with the last fifth held out."""
    train_count = len(features) * 4 // 5
    model = KNeighborsRegressor(10, n_jobs=torch.get_num_threads()).fit(features[:train_count], position[:train_count])
    predictions = np.concatenate([model.predict(None), model.predict(features[train_count:])])
    errors = np.linalg.norm(predictions - position, axis=1)
    return [errors[:train_count].mean(), errors[train_count:].mean()]
