"""The text in the report of `map` and `dataset` that states how the scores were computed."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch_corrmetrics.cli.maps.dataset_index import DatasetIndex
from torch_corrmetrics.cli.maps.metric_plan import MetricPlan
from torch_corrmetrics.cli.maps.options import DatasetPaths
from torch_corrmetrics.cli.maps.pair_files import IDENTITY
from torch_corrmetrics.cli.maps.scoring import DatasetScorer
from torch_corrmetrics.cli.report import Direction, describe_direction
from torch_corrmetrics.cli.table_writers import OVERALL
from torch_corrmetrics.correspondence.pck import PCK, HitRateCurveMetric

GEODESIC_DESCRIPTIONS = {"dijkstra": "along the edges (Dijkstra)", "heat": "by the heat method", "exact": "exact"}
NORMALIZATION_DESCRIPTIONS = {
    "diameter": "over A's diameter",
    "sqrt_area": "over the root of A's area",
    None: "in the shapes' units",
}
AVERAGE_DESCRIPTIONS = {"pair": "mean of the pairs' scores", "point": "mean over the points of all pairs"}
SYMMETRY_DESCRIPTIONS = {
    "point": "each point uses the nearer of the direct and the mirrored truth",
    "pair": "each pair uses the better of the direct and the mirrored truth",
}
FORM_DESCRIPTIONS = {
    "indices": "vertex indices",
    "barycentric": "barycentric points",
    "points": "xyz positions",
    "soft": "soft maps, whose largest weights give the vertex map",
    "features": "features, matched by cosine similarity",
    "fmap": "functional maps",
    "fmap_adjoint": "functional maps, converted by their adjoint",
}


def describe_dataset(index: DatasetIndex, paths: DatasetPaths, plan: MetricPlan) -> dict[str, str]:
    """Return the lines about the pairs and their maps."""
    self_pair_count = sum(pair.shape_a == pair.shape_b for pair in index.pairs)
    conventions = {"pairs": f"{len(index.pairs):,}, of which {self_pair_count:,} map a shape to itself"}
    if cross_category_count := sum("cross_category" in pair.truth for pair in index.pairs):
        conventions["pairs"] += f" and {cross_category_count:,} use a cross-category ground truth"
    if paths.pairs is not None:
        conventions["pairs"] += f"; listed in {paths.pairs}, {'A before B' if index.is_a_first else 'B before A'}"
    if category_counts := Counter(pair.category for pair in index.pairs if pair.category != OVERALL):
        conventions["categories"] = ", ".join(f"{category} ({count:,})" for category, count in category_counts.items())
    conventions["maps"] = "from B to A"
    if patterns := {name: method.map_pattern for name, method in index.methods.items() if method.maps is not None}:
        conventions["maps"] += f", named {_join_by_method(patterns)}"
    if index.unused_entries:
        conventions["maps"] += f"; {len(index.unused_entries):,} other entries are left out"
    conventions["average"] = AVERAGE_DESCRIPTIONS[plan.curve.average]
    return conventions


def describe_scoring(scorer: DatasetScorer) -> dict[str, str]:
    """Return the lines about the protocol and the inputs. This is a collective."""
    plan = scorer.plan
    conventions = {}
    forms = {method: reader.form for method, reader in scorer.prediction_readers.items()}
    if set(forms.values()) != {"indices"}:
        conventions["predictions"] = _join_by_method(
            {method: FORM_DESCRIPTIONS[form] for method, form in forms.items()}
        )
    conventions["protocol"] = plan.options.protocol
    bases = {
        method: reader.indices.describe_base()
        for method, reader in scorer.prediction_readers.items()
        if reader.indices is not None
    }
    index_phrases = [f"maps {_join_by_method(bases)}"] if bases else []
    if scorer.has_truth:
        is_euclidean = plan.curve.distance == "euclidean" or set(forms.values()) == {"points"}
        distance = "straight-line" if is_euclidean else f"geodesic, {GEODESIC_DESCRIPTIONS[plan.geodesics]}"
        conventions["errors"] = f"{distance}, {NORMALIZATION_DESCRIPTIONS[plan.curve.normalize]}"
        if any(spec.options for spec in plan.options.metrics):
            conventions["errors"] += ", unless the options in a key say otherwise"
        if plan.options.symmetry:
            conventions["symmetry"] = SYMMETRY_DESCRIPTIONS[plan.options.symmetry]
        truth = scorer.pairs[0].truth
        is_identity = truth["corr_a"] is IDENTITY and not truth.keys() & {"corr_b", "corr_a_sym"}
        index_phrases.append(
            f"ground truth {'the identity' if is_identity else scorer.truth_reader.indices.describe_base()}"
        )
    else:
        conventions["ground truth"] = "absent, so the errors are left out"
    if index_phrases:
        conventions["indices"] = ", ".join(index_phrases)
    unmatched_counts = scorer.count_unmatched()
    if any(unmatched_counts.values()):
        counts = _join_by_method({method: f"{count:,} vertices" for method, count in unmatched_counts.items()})
        conventions["unmatched"] = counts + (_describe_penalty(plan) if scorer.has_truth else "")
    return conventions


def describe_score(metric: Any, direction: Direction) -> str:
    """Return the note beside one score."""
    phrases = [describe_direction(direction)]
    if isinstance(metric, HitRateCurveMetric):
        phrases.append(f"{metric.n_steps} thresholds up to {metric.t_max}")
    elif isinstance(metric, PCK):
        phrases.append(f"threshold {metric.threshold}")
    elif getattr(metric, "squared", False):
        phrases.append(f"squared straight-line distance, {NORMALIZATION_DESCRIPTIONS[metric.normalize]}")
    elif getattr(metric, "distance", "") == "euclidean":
        phrases.append("straight-line distance" + (" and diameter" if metric.normalize == "diameter" else ""))
    return "; ".join(filter(None, phrases))


def _describe_penalty(plan: MetricPlan) -> str:
    description = " with a ground truth; each is a miss, and its error is A's diameter"
    if any("missing" in spec.options for spec in plan.options.metrics):
        description += ", except under missing=ignore"
    return description


def _join_by_method(texts: Mapping[str, str]) -> str:
    """Return each distinct text with the methods that it describes, or the text alone if it describes all."""
    methods_by_text: dict[str, list[str]] = {}
    for method, text in texts.items():
        methods_by_text.setdefault(text, []).append(method)
    if len(methods_by_text) == 1:
        return next(iter(methods_by_text))
    return "; ".join(f"{text} for {', '.join(methods)}" for text, methods in methods_by_text.items())
