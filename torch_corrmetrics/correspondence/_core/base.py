"""The base classes of the correspondence metrics."""

import math
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, Unpack

import torch
from torch import Tensor

from torch_corrmetrics._distributed import process_groups
from torch_corrmetrics._distributed.communicator import LOCAL_COMMUNICATOR
from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._metric.base import GatheredState, TableMetric
from torch_corrmetrics._metric.functional import compute_stateless
from torch_corrmetrics._metric.inputs import as_tensor, check_choice, find_device
from torch_corrmetrics._metric.keywords import make_unknown_keyword_error
from torch_corrmetrics._metric.results import UndefinedScoreError, call_or_nan, warn_undefined
from torch_corrmetrics._metric.table import Table
from torch_corrmetrics.correspondence._core.batch import Batch
from torch_corrmetrics.correspondence._core.batch_ops import get_constant
from torch_corrmetrics.correspondence._core.fingerprint import compute_fingerprints
from torch_corrmetrics.correspondence._core.inputs import INPUTS, Input, InputRequirements, MissingInputError
from torch_corrmetrics.correspondence._core.names import Average, MapSource
from torch_corrmetrics.correspondence._core.options import MetricClassOptions
from torch_corrmetrics.correspondence._core.pair import Pair

# Each pair's `[batch or 1, k]` totals, and the count that divides them. A count of 0 excludes the pair.
type Sums = tuple[Tensor, Tensor | int]

_NEEDS_FINGERPRINT = "_needs_fingerprint"  # a flag among the inputs, from `_convert_indexed_batch` to `_convert_batch`


class SumsMetric(TableMetric):
    """The state of the metrics and of the evaluator: one column per score, with each pair's totals and count."""

    _rows_are_samples = False
    _identifying_columns = ("fingerprint",)
    _optional_columns: Collection[str] = ("fingerprint",)

    def __init__(self, **kwargs: Any) -> None:
        super().__init__([*self._declare_columns(), "fingerprint"], **kwargs)

    @abstractmethod
    def _declare_columns(self) -> list[str]:
        """Return the names of the state's columns. This runs once, before the state is created."""

    @abstractmethod
    def _create_batch(self, inputs: dict[str, Any]) -> Batch:
        """Validate the inputs, none of which is None."""

    @abstractmethod
    def _compute_sums(self, batch: Batch) -> Mapping[str, Sums]:
        """Return the sums by result key, which is `""` for a result that is not a dict."""

    def _convert_indexed_batch(self, inputs: dict[str, Any]) -> Table:
        # A sampler pads only with several ranks, and `index` identifies the padding without a fingerprint.
        if not self._is_function and inputs.get("index") is None:
            _, world_size = process_groups.get_rank_and_world_size(self.process_group)
            inputs[_NEEDS_FINGERPRINT] = world_size > 1
        return super()._convert_indexed_batch(inputs)

    def _convert_batch(self, inputs: Mapping[str, Any]) -> Table:
        present_inputs = {name: value for name, value in inputs.items() if value is not None}
        needs_fingerprint = present_inputs.pop(_NEEDS_FINGERPRINT, False)
        batch = self._create_batch(present_inputs)
        if not batch.size:
            return {}
        columns = {}
        for key, (totals, count) in self._compute_sums(batch).items():
            counts = count if isinstance(count, Tensor) else get_constant(count, batch.device)
            parts = [_expand_to_pairs(totals.double(), batch.size), _expand_to_pairs(counts, batch.size)]
            columns[get_column_name(key)] = torch.cat(parts, 1)
        if needs_fingerprint:
            columns["fingerprint"] = compute_fingerprints(batch)
        return columns

    def _read_inputs(
        self, inputs: Mapping[str, Any], used: Mapping[str, Input], map_source: MapSource | None = None
    ) -> Batch:
        """Return the batch of the `used` inputs. The family's other inputs are ignored."""
        if "corr_b" in inputs and "corr_a" not in inputs:
            raise ValueError(
                "`corr_b` needs `corr_a`: the ground truth says that `corr_b[i]` on B is `corr_a[i]` on A."
            )
        checks_device = not self._is_function and self.device.type == "cpu"  # a function runs on its inputs' device
        used_inputs = {}
        for name, value in inputs.items():
            if name in used:
                used_inputs[name] = value
                if checks_device:
                    self._check_device(name, find_device(value))
            elif name not in INPUTS and name not in (known_names := self._get_input_names(vars(self))):
                raise make_unknown_keyword_error(name, f"{type(self).__name__}.update", known_names[1:])
        context = ExecutionContext(self.backend, LOCAL_COMMUNICATOR, self.progress)
        return Batch(used_inputs, used, self._work_device, self.validate_args, context, map_source)


class CorrespondenceMetric(SumsMetric):
    """The base class of the built-in and of user-defined correspondence metrics.

    A subclass lists its `required_inputs`, and implements `score_pair` or else, as the built-in metrics do,
    `score_batch`. Batches, `index`, DDP and `CorrespondenceEvaluator` then work for it.

    Attributes:
        required_inputs: the first may be passed by position. `"dist_a | shape_a"` requires either input, and
            `"feat_a + feat_b"` both. `"corr_a"` requires the ground truth.
        optional_inputs: the others that are read and validated; by default all.
        own_inputs: additional inputs, each with the axes of one pair's array: `{"confidence": ("n_b",)}`.
        pools_points: whether `score_batch` gives sums over points, which `average="point"` needs.
        result_keys: the keys of the result, if that is a dict.

    Args:
        average: `"pair"`, the mean of the pairs' values; `"none"`, one value for each pair; or, for a metric that is a
            mean over points, `"point"`, which pools the points of all pairs.
        kwargs: `validate_args`, `key`, `backend`, `progress` and the options of `torchmetrics.Metric`.

    Example:
        >>> class WorstError(CorrespondenceMetric):
        ...     higher_is_better = False
        ...     required_inputs = ("p2p21", "corr_a", "dist_a | shape_a")
        ...
        ...     def score_pair(self, pair):
        ...         return pair.point_errors().max()
        >>> WorstError()([0, 2, 2], corr_a=[0, 1, 2], dist_a=[[0, 1, 4], [1, 0, 3], [4, 3, 0]])
        tensor(0.7500, dtype=torch.float64)
    """

    higher_is_better: bool | None = None
    required_inputs: Sequence[str] = ()
    optional_inputs: Sequence[str] = tuple(INPUTS)
    own_inputs: Mapping[str, Sequence[str]] = {}
    pools_points = False

    def __init__(self, *, average: Average | None = "pair", **kwargs: Unpack[MetricClassOptions]) -> None:
        super().__init__(**kwargs)
        self.average = "none" if average is None else average
        check_choice("average", self.average, Average if self.pools_points else ("pair", "none"))

    def score_pair(self, pair: Pair) -> Any:
        """Return one pair's score: a number, a dict with the `result_keys`, or None to leave the pair out.

        Raise `UndefinedScoreError` to make it NaN.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement `score_pair` or `score_batch`.")

    def score_batch(self, batch: Batch) -> Sums | Mapping[str, Sums]:
        """Return all pairs' scores as `(totals, counts)`, or a dict of those by key. The default calls `score_pair`.

        The totals are `[batch]` or `[batch, 1]`. The counts that divide them have the same shape, or are one number. A
        pair whose count is 0 is left out.
        """
        scores = [call_or_nan(self.score_pair, Pair(batch, pair_index)) for pair_index in range(batch.size)]
        counts = batch.move_to_device(torch.tensor([score is not None for score in scores]))
        sums = {}
        for key in self._get_score_keys():
            totals = [batch.move_to_device(self._convert_pair_score(score, key)).double() for score in scores]
            sums[key] = (torch.stack(totals), counts)
        return sums

    def update(self, *prediction: Any, **inputs: Any) -> None:
        """Add a pair or a batch of pairs. The first of `required_inputs` may be passed by position."""
        if len(prediction) > 1:
            name = self._input_requirements.positional_name
            raise TypeError(f"Only `{name}` may be passed by position, but got {len(prediction)} inputs.")
        self._store_batch(**{"prediction": prediction[0] if prediction else None, **inputs})

    @classmethod
    def _get_input_names(cls, options: Mapping[str, Any]) -> Sequence[str]:
        return ("prediction", *INPUTS, "index", *options.get("own_inputs", cls.own_inputs))

    @cached_property
    def _input_requirements(self) -> InputRequirements:
        return InputRequirements(self.required_inputs, self.optional_inputs, self.own_inputs)

    def _get_score_keys(self) -> Collection[str]:
        return self.result_keys or ("",)

    def _declare_columns(self) -> list[str]:
        return list(map(get_column_name, self._get_score_keys()))

    def _get_key_inputs(self, key: str | None) -> Sequence[str]:
        """Return the inputs that the score under one of the `result_keys` may need."""
        return self._input_requirements.required_names

    def _describe_column(self, column: str, other_columns: Collection[str]) -> str:
        keys = {get_column_name(key): key for key in self.result_keys}
        if column not in keys:
            return super()._describe_column(column, other_columns)
        other_inputs = [self._get_key_inputs(key) for name, key in keys.items() if name in other_columns]
        return describe_score_inputs(keys[column], self._get_key_inputs(keys[column]), other_inputs)

    # From inputs to rows

    def _create_batch(self, inputs: dict[str, Any]) -> Batch:
        positional_name = self._input_requirements.positional_name
        if "prediction" in inputs:
            if positional_name in inputs:
                raise TypeError(
                    f"{type(self).__name__}.update got `{positional_name}` both by position and by keyword."
                )
            inputs = {positional_name: inputs.pop("prediction"), **inputs}
        if missing_inputs := self._input_requirements.describe_missing_inputs(inputs):
            input_names = ", ".join(inputs) or "no input"
            raise MissingInputError(f"{type(self).__name__} needs {missing_inputs}, but got {input_names}.")
        return self._read_inputs(inputs, self._input_requirements.used)

    def _compute_sums(self, batch: Batch) -> Mapping[str, Sums]:
        try:
            sums = self.score_batch(batch)
        except UndefinedScoreError as error:
            return dict.fromkeys(self._get_score_keys(), (warn_undefined(str(error), batch.device), 1))
        return {"": sums} if isinstance(sums, tuple) else sums

    def _convert_pair_score(self, score: Any, key: str) -> Tensor:
        """Return the entry `key` of a result of `score_pair`, as `[1]`."""
        is_undefined = score is None or (isinstance(score, Tensor) and key and score.isnan().all())
        if isinstance(score, Mapping) and score.keys() == set(self.result_keys):
            score = score[key]
        elif key and not is_undefined:
            raise ValueError(f"`score_pair` must return a dict with the keys {self.result_keys}, but returned {score}.")
        value = None if isinstance(score, Mapping) else as_tensor("score_pair", 0 if score is None else score)
        if value is None or value.numel() != 1:
            raise ValueError(f"`score_pair` must return one number, or a dict of `result_keys`, but returned {score}.")
        return value.reshape(1)

    # From rows to a result

    def _get_present_keys(self, columns: Collection[str]) -> Collection[str]:
        return [key for key in self.result_keys if not columns or get_column_name(key) in columns]

    def _compute_score(self, rows: GatheredState) -> Any:
        if not self.result_keys:
            return self._aggregate_column(rows, "")
        return {key: self._aggregate_column(rows, key) for key in self._get_present_keys(rows.columns)}

    def _aggregate_column(self, rows: GatheredState, key: str, average: Average | None = None) -> Any:
        """Return the score whose sums are stored under `key`."""
        average = average or self.average
        if not rows.columns:
            nan = warn_undefined("there are no data", rows.device)
            return self._format_score(nan.expand((0, 1) if average == "none" else 1))
        sums = rows.columns[get_column_name(key)]
        values = _average_sums(sums, average)
        if math.isnan(values.sum().item()):
            counted_sums = sums[sums[:, -1] != 0]
            if not len(sums):
                warn_undefined("a category has no pairs")
            elif not len(counted_sums):
                warn_undefined(
                    "every pair was left out, since none has a row of ground truth, an edge or a face that counts"
                )
            elif bool(counted_sums.isnan().any()):
                warn_undefined(
                    "some shape A has no area or extent, so that the diameter or area that divides the score is 0; or "
                    "an unchecked input holds NaN; or `score_pair` returned NaN"
                )
            if average != "none":
                values = _average_sums(counted_sums, average)
        return self._format_score(values)

    def _format_score(self, values: Tensor) -> Any:
        """Return the result for the averaged `[…, k]` ratios of totals to counts."""
        return values.squeeze(-1)


def score_pairs(metric_class: type[SumsMetric], /, **keywords: Any) -> Any:
    """The body of each function of the family. Its `keywords` are the class's options and the inputs of `update`."""
    options, inputs = split_keywords(metric_class, keywords)
    return compute_stateless(metric_class, options, **inputs)


def split_keywords(
    metric_class: type[SumsMetric], keywords: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a function's options and its inputs. Every function accepts all inputs of the family."""
    input_names = set(metric_class._get_input_names(keywords))
    options = {name: value for name, value in keywords.items() if name not in input_names}
    inputs = {name: value for name, value in keywords.items() if name in input_names and value is not None}
    return options, inputs


def get_column_name(key: str) -> str:
    """Return the state's name for a score. The prefix prevents a collision with an attribute of the metric."""
    return f"sums_{key}" if key else "sums"


def describe_score_inputs(key: str, input_names: Sequence[str], other_inputs: Collection[Sequence[str]]) -> str:
    """Name the inputs that one score needs and other scores do not, for an error about updates that differ."""
    distinct_names = [name for name in input_names if not any(name in names for names in other_inputs)]
    formatted_names = " or ".join(f"`{name}`" for name in dict.fromkeys(distinct_names or input_names))
    return f"{formatted_names}, which {key} needs,"


def _expand_to_pairs(values: Tensor, pair_count: int) -> Tensor:
    if values.ndim != 2:
        values = values.reshape(-1, 1)
    return values if values.shape[0] == pair_count else values.expand(pair_count, -1)


def _average_sums(sums: Tensor, average: Average) -> Tensor:
    if average == "point":
        sums = sums.sum(0)
    values = sums[..., :-1] / sums[..., -1:]
    return values.mean(0) if average == "pair" else values
