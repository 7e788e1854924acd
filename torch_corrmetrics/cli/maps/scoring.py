"""Feeding the pairs of `map` and `dataset` to one evaluator per method."""

import re
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from torch import Tensor

from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics.cli.maps.metric_plan import MetricPlan
from torch_corrmetrics.cli.maps.options import MethodFormat
from torch_corrmetrics.cli.maps.pair_files import PairFiles
from torch_corrmetrics.cli.maps.prediction_reader import DERIVED_FORMS, MAP_INPUTS, PredictionReader
from torch_corrmetrics.cli.maps.shape_cache import ShapeCache
from torch_corrmetrics.cli.maps.truth_reader import TruthReader
from torch_corrmetrics.cli.session import Session
from torch_corrmetrics.cli.table_writers import OVERALL, prefix_category
from torch_corrmetrics.correspondence.evaluator import CorrespondenceEvaluator

MAX_BATCH_VERTICES = 30_000  # small shapes are batched, because each `update` has a fixed cost


class DatasetScorer:
    """Scores every method on the same pairs. Under torchrun, each rank reads and scores one shard of the pairs.

    Args:
        session: the running command.
        pairs: all pairs, sorted by A.
        plan: the metrics.
        formats: the format of each method's maps.
        corr_base: the base of the ground truth.

    Attributes:
        categories: of the pairs, without `OVERALL`.
        evaluators: by method.
    """

    def __init__(
        self,
        session: Session,
        pairs: Sequence[PairFiles],
        plan: MetricPlan,
        formats: Mapping[str, MethodFormat],
        corr_base: str,
    ) -> None:
        self.session = session
        self.pairs = pairs
        self.plan = plan
        self.has_truth = "corr_a" in pairs[0].truth
        self.categories = list(dict.fromkeys(pair.category for pair in pairs if pair.category != OVERALL))
        # The evaluators get integer categories, because some pairs may have none and the names are arbitrary text.
        categories = dict.fromkeys(pair.category for pair in pairs)
        self._category_codes = {category: code for code, category in enumerate(categories)}
        self.shapes = ShapeCache(plan.geodesics, session.device)
        self.truth_reader = TruthReader(corr_base, self.shapes)
        self.prediction_readers = {
            method: PredictionReader(method, formats[method], pairs[0], self.shapes, session.device)
            for method in pairs[0].predictions
        }
        self.evaluators: dict[str, CorrespondenceEvaluator] = {}
        self._required_inputs: dict[str, set[str]] = {}
        for method, metrics in plan.select_metrics(self.prediction_readers, pairs[0].truth.keys()).items():
            self._required_inputs[method] = {
                name for metric in metrics.values() for name in metric._input_requirements.required_names
            }
            form: Any = self.prediction_readers[method].form
            has_derived_map = form in DERIVED_FORMS and "p2p21" in self._required_inputs[method]
            evaluator = CorrespondenceEvaluator(
                metrics,
                map_from=form if has_derived_map else None,
                categories=list(self._category_codes.values()) if self.categories else None,
                progress=session.progress,
            )
            self.evaluators[method] = evaluator.to(session.device)
        self._unmatched_counts: Counter[str] = Counter()

    def score_pairs(self) -> None:
        """Update the evaluators with this rank's shard. This is a collective."""
        communicator = self.session.communicator
        shard = communicator.get_shard(len(self.pairs))
        for prediction_reader in self.prediction_readers.values():
            prediction_reader.infer_base(self.pairs[shard], communicator)
        self.truth_reader.infer_base(self.pairs[shard], communicator)

        batch_size = max(1, MAX_BATCH_VERTICES // self.shapes.count_vertices(self.pairs[0].shape_b))
        if any(reader.form == "soft" for reader in self.prediction_readers.values()):
            batch_size = 1  # a dense soft map is as large as a distance matrix
        for block in ExecutionContext(progress=self.session.progress).iterate_blocks(shard, batch_size, "pairs"):
            for _, pair_indices in groupby(range(block.start, block.stop), self._get_batch_key):
                self._score_batch(list(pair_indices))
        self._warn_of_contradicted_base()

    def name_categories(self, results: Mapping[str, Any]) -> dict[str, Any]:
        """Return an evaluator's scores or curves, with each category's name in place of its code."""
        categories = {str(code): category for category, code in self._category_codes.items()}
        named_results = {}
        for key, value in results.items():
            code, _, overall_key = key.partition("/")
            if code not in categories:
                named_results[key] = value
            elif categories[code] != OVERALL:
                named_results[prefix_category(overall_key, categories[code])] = value
        return named_results

    def count_unmatched(self) -> dict[str, int]:
        """Return each method's unmatched vertices, of those that have a ground truth if any do. A collective."""
        counts_by_rank = self.session.communicator.gather_json(self._unmatched_counts)
        return {method: sum(counts.get(method, 0) for counts in counts_by_rank) for method in self.evaluators}

    def _get_batch_key(self, pair_index: int) -> tuple[Any, str]:
        return self.pairs[pair_index].shape_a, self.pairs[pair_index].category

    def _score_batch(self, pair_indices: list[int]) -> None:
        """Score pairs with the same shape A and category. All methods run now, to share the geodesics on A."""
        pairs = [self.pairs[index] for index in pair_indices]
        truths = [self.truth_reader.read(pair) for pair in pairs]
        for method, reader in self.prediction_readers.items():
            batch = []
            for pair, truth in zip(pairs, truths, strict=True):
                inputs = reader.read(pair, with_reverse="p2p12" in self._required_inputs[method]) | truth
                if "shape_b" in self._required_inputs[method]:
                    inputs["shape_b"] = self.shapes.get_shape_b(pair.shape_b)
                batch.append(inputs)
            self._update(method, pair_indices, batch)
            self._unmatched_counts[method] += sum(map(self._count_unmatched_vertices, batch))

    def _update(self, method: str, pair_indices: list[int], batch: list[dict[str, Any]]) -> None:
        pair = self.pairs[pair_indices[0]]
        shape_a = self.shapes.get_shape_a(pair.shape_a)
        category = self._category_codes[pair.category] if self.categories else None
        try:
            self.evaluators[method].update(batch, shape_a=shape_a, index=pair_indices, category=category)
        except (ValueError, MemoryError) as error:
            if len(batch) == 1:
                raise ValueError(self._explain_error(error, pair, method)) from None
            # A rejected batch stores nothing, so retry its pairs separately to find the invalid one.
            for pair_index, inputs in zip(pair_indices, batch, strict=True):
                self._update(method, [pair_index], [inputs])

    def _count_unmatched_vertices(self, inputs: Mapping[str, Any]) -> int:
        """Count the vertices of B without a match. With a ground truth, count only those that are scored."""
        matches = inputs.get("p2p21", inputs.get("barycentric_ba"))
        if not isinstance(matches, Tensor):
            return 0
        is_unmatched = (matches if matches.ndim == 1 else matches[:, 0]).cpu() < 0
        if "corr_a" not in inputs or not is_unmatched.any():
            return int(is_unmatched.sum())
        is_scored = (inputs["corr_a"] >= 0) & (inputs["corr_b"] >= 0)
        if "mask_a" in inputs and self.plan.curve.masked:
            is_scored &= inputs["mask_a"][inputs["corr_a"]] > 0
        return int(is_unmatched[inputs["corr_b"][is_scored].unique()].sum())

    def _warn_of_contradicted_base(self) -> None:
        """Emit one warning for the maps of each method and for the ground truth. This is a collective."""
        index_readers = [*(reader.indices for reader in self.prediction_readers.values()), self.truth_reader.indices]
        local_messages = [reader.warning for reader in index_readers if reader is not None]
        for messages in zip(*self.session.communicator.gather_json(local_messages), strict=True):
            if any(messages):
                warnings.warn(next(filter(None, messages)), stacklevel=2)

    def _explain_error(self, error: Exception, pair: PairFiles, method: str) -> str:
        """Return the library's message, with file names in place of argument names."""
        files = {name: source.name for name, source in {**pair.truth, **pair.predictions[method]}.items()}
        files |= {"shape_a": str(pair.shape_a), "shape_b": str(pair.shape_b)}
        if "map" in files:
            files |= dict.fromkeys(MAP_INPUTS.values(), files["map"])
        if "reverse_map" in files:
            files |= dict.fromkeys(("p2p12", "fmap21"), files["reverse_map"])
        message = re.sub(r"`(\w+)`", lambda match: files.get(match[1], match[0]), self.plan.rewrite_advice(str(error)))
        return f"Cannot score {pair.get_prediction_name(method)} on {pair.shape_a}: {message}"
