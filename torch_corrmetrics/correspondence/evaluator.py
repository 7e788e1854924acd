"""Several correspondence metrics at once."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self, Unpack

import torch
from torch import Tensor

from torch_corrmetrics._memoize import Memoized
from torch_corrmetrics._metric.base import GatheredState
from torch_corrmetrics._metric.evaluator import Evaluator
from torch_corrmetrics._metric.inputs import check_choice, get_choices
from torch_corrmetrics._metric.keywords import normalize_spelling
from torch_corrmetrics._metric.table import Table, count_rows
from torch_corrmetrics.correspondence._core.base import (
    CorrespondenceMetric,
    Sums,
    SumsMetric,
    describe_score_inputs,
    get_column_name,
    score_pairs,
)
from torch_corrmetrics.correspondence._core.batch import Batch
from torch_corrmetrics.correspondence._core.categories import encode_categories, validate_categories
from torch_corrmetrics.correspondence._core.derived_maps import SOURCE_INPUTS
from torch_corrmetrics.correspondence._core.inputs import (
    INPUTS,
    MAP_INPUTS,
    MISSING_TRUTH_ADVICE,
    Input,
    MissingInputError,
)
from torch_corrmetrics.correspondence._core.names import Average, MapSource, ProtocolName
from torch_corrmetrics.correspondence._core.options import (
    EvaluatorInputs,
    EvaluatorOptions,
    MetricClassOptions,
    Overrides,
    ProtocolOptions,
)
from torch_corrmetrics.correspondence.protocols import NEWER_THAN_FORMAT_1, PROTOCOLS, create_protocol_metrics

type Members = Sequence[CorrespondenceMetric] | Mapping[str, CorrespondenceMetric]

TRUTH_INPUTS = ("corr_a", "corr_a_sym", "scale_a")  # a member that lacks only these is skipped with a warning


class UpdatePlan(NamedTuple):
    """What an evaluator does with one combination of input names."""

    used_inputs: dict[str, Input]
    map_source: MapSource | None  # of `p2p21`, if that is derived
    warning: str  # about skipped members; empty if there is none


class CorrespondenceEvaluator(Evaluator[CorrespondenceMetric], SumsMetric, Memoized):
    """Several correspondence metrics, which share one computation of the map, point errors, diameter and geodesics.

    A metric whose inputs are absent is skipped, and is absent from the result. The first `update` after a reset
    fixes which metrics run, so that every score covers the same pairs.

    Args:
        metrics: a list, keyed by the metrics' snake-case names, or a dict. A metric that returns a dict adds its own
            keys, as `<name>_<key>` if `metrics` is a dict. The default is geodesic, Euclidean, partial and soft error,
            PCK-AUC, overlap IoU, both coverages and Dirichlet energy. The metrics only provide their formulas and
            options: the state is stored here.
        map_from: derive `p2p21` from `"features"` (the nearest of `feat_a` to each of `feat_b`, by cosine), or from
            `fmap12`, `evecs_a` and `evecs_b` by `point_map`: `"fmap"` or `"fmap_adjoint"`. By default a map that is
            passed is used, or else the one source that is present.
        categories: the possible values of the input `category`. Each adds the scores of its pairs, as `category/key`.
        kwargs: `validate_args`, `key`, `backend`, `progress` and the options of `torchmetrics.Metric`.

    Example:
        >>> evaluator = CorrespondenceEvaluator()
        >>> evaluator.update({"p2p21": [0, 2, 2]}, corr_a=[0, 1, 2], dist_a=[[0, 1, 4], [1, 0, 3], [4, 3, 0]])
        >>> {key: round(value.item(), 3) for key, value in evaluator.compute().items()}
        {'geodesic_error': 0.25, 'pck_auc': 0.667, 'coverage_count': 0.667}
    """

    higher_is_better = None

    def __init__(
        self,
        metrics: Members | None = None,
        *,
        map_from: MapSource | None = None,
        categories: Sequence[str | int] | None = None,
        **kwargs: Unpack[MetricClassOptions],
    ) -> None:
        check_choice("map_from", map_from, (*get_choices(MapSource), None))
        self.map_from = map_from
        self.categories = validate_categories(categories)
        if metrics is None:
            metrics = {key: member for key, member in create_protocol_metrics("default").items() if not member.is_curve}
        super().__init__(metrics, CorrespondenceMetric, **kwargs)
        self._descriptions = dict(INPUTS)
        for member in self.metrics.values():
            for name, description in member._input_requirements.used.items():
                if self._descriptions.setdefault(name, description) != description:
                    raise ValueError(f"Two metrics declare their own input `{name}` with different axes. Rename one.")
        if map_from and not any(
            "p2p21" in member._input_requirements.required_names for member in self.metrics.values()
        ):
            raise ValueError(f"`map_from` is {map_from!r}, but is unused, since none of the metrics requires `p2p21`.")
        if any(self.metrics.keys() == protocol.members.keys() for protocol in PROTOCOLS.values()):
            self._optional_columns = (*self._optional_columns, *map(get_column_name, NEWER_THAN_FORMAT_1))

    @classmethod
    def from_protocol(cls, name: ProtocolName, **overrides: Unpack[ProtocolOptions]) -> Self:
        """Return the evaluator whose scores compare with a group of papers. Its `curves()` has the `pck_curve`.

        Args:
            name: `"default"`, `"geomfum"`, `"ulrssm"`, `"diffusionnet"`, `"dpc"` or `"echomatch"`.
            overrides: options of its metrics, such as `t_max` or `symmetry`, each of which goes to all that have it;
                and the evaluator's own, such as `map_from` or `categories`.
        """
        options: dict[str, Any] = dict(overrides)
        settings = {option: options.pop(option) for option in Overrides.__annotations__ if option in options}
        return cls(create_protocol_metrics(name, **settings), **options)

    def update(self, result: Any = None, **inputs: Unpack[EvaluatorInputs]) -> None:
        """Add a pair or a batch of pairs.

        Args:
            result: a dict, or an object with `to_dict()`, or a list of them, one for each pair. Unknown keys and None
                values are ignored, but a key that misspells an absent input is an error.
            inputs: more inputs, which override those in `result`. `category` is one of `categories` for the whole
                batch, or one for each pair.
        """
        self._store_batch(result=result, **inputs)

    def curves(self) -> dict[str, Any]:
        """Return the results of the members that give curves. Like `compute`, every rank must call it."""
        keys = self._add_category_keys([key for key in self._sources if key not in self.result_keys])
        return self._compute_synchronized(lambda rows: self._compute_report(rows, keys))

    def per_pair(self) -> dict[str, Tensor]:
        """Return each score for every pair, in `index` order. Like `compute`, every rank must call it."""
        keys = [key for key in self._sources if key in self.result_keys]
        return self._compute_synchronized(lambda rows: self._compute_report(rows, keys, average="none"))

    # The state

    def _declare_columns(self) -> list[str]:
        # For each key `category/key`, the category's index and the key of the score over all pairs.
        self._category_sources = {
            f"{category}/{key}": (index, key) for index, category in enumerate(self.categories) for key in self._sources
        }
        if duplicate_keys := self._category_sources.keys() & self._sources.keys():
            raise ValueError(f"The key {min(duplicate_keys)!r} names both a metric and the score of a category.")
        directions = {key: self._get_direction(key) for key in self.result_keys}
        for category_key, (_, key) in self._category_sources.items():
            if key in directions:
                directions[category_key] = directions[key]
        self.result_keys = directions
        return [*map(get_column_name, self._sources), *(["category"] if self.categories else [])]

    def _describe_column(self, column: str, other_columns: Collection[str]) -> str:
        column_inputs = {
            get_column_name(key): self.metrics[name]._get_key_inputs(member_key or self.metrics[name].key)
            for key, (name, member_key) in self._sources.items()
        }
        if column not in column_inputs:
            return super()._describe_column(column, other_columns)
        other_inputs = [column_inputs[name] for name in other_columns if name in column_inputs]
        key = next(key for key in self._sources if get_column_name(key) == column)
        return describe_score_inputs(key, column_inputs[column], other_inputs)

    # From inputs to rows

    @classmethod
    def _get_input_names(cls, options: Mapping[str, Any]) -> Sequence[str]:
        metrics = options["metrics"]
        members = list(metrics.values()) if isinstance(metrics, Mapping) else metrics
        if not isinstance(members, Sequence):  # the default members, or an invalid value that the constructor reports
            members = ()
        own_names = [name for member in members for name in getattr(member, "own_inputs", ())]
        return ("result", *INPUTS, "index", "category", *own_names)

    def _convert_indexed_batch(self, inputs: dict[str, Any]) -> Table:
        result = inputs.pop("result", None)
        if result is not None:
            keywords = {name: value for name, value in inputs.items() if value is not None}
            known_names = [*self._descriptions, "index", *(["category"] if self.categories else [])]
            inputs = _extract_inputs(result, known_names, keywords) | keywords
        return super()._convert_indexed_batch(inputs)

    def _convert_batch(self, inputs: Mapping[str, Any]) -> Table:
        category = inputs.get("category")
        if not self.categories:
            if category is not None and "category" not in self._descriptions:  # it may be a member's own input
                raise ValueError("`category` needs the option `categories`, which lists its values in the constructor.")
            return super()._convert_batch(inputs)
        columns = super()._convert_batch(inputs)
        if columns:
            codes = encode_categories(category, self.categories, count_rows(columns))
            columns["category"] = torch.tensor(codes).to(self._work_device, non_blocking=True)
        return columns

    def _create_batch(self, inputs: dict[str, Any]) -> Batch:
        if self.map_from is not None:
            inputs = {name: value for name, value in inputs.items() if name not in MAP_INPUTS}
        plan = self.get_or_compute(CorrespondenceEvaluator._plan_update, *inputs)
        batch = self._read_inputs(inputs, plan.used_inputs, plan.map_source)
        if plan.warning and not self._update_count:
            warnings.warn(plan.warning, stacklevel=2)
        return batch

    def _plan_update(self, *input_names: str) -> UpdatePlan:
        map_source, warning = self._select_map_source(input_names)
        available_names = (*input_names, "p2p21") if map_source else input_names
        members = self._select_members(*available_names)
        if not members:
            reasons = [
                f"{name} lacks {member._input_requirements.describe_missing_inputs(available_names)}"
                for name, member in self.metrics.items()
            ]
            message = f"No metric can run on {', '.join(input_names) or 'no input'}: {'; '.join(reasons)}. {warning}"
            raise MissingInputError(message.strip())
        used_inputs = {name: INPUTS[name] for name in (SOURCE_INPUTS[map_source] if map_source else ())}
        for member in members.values():
            used_inputs |= member._input_requirements.used

        skipped_names = [name for name in self._select_members(*available_names, *TRUTH_INPUTS) if name not in members]
        if skipped_names:
            missing_inputs = self.metrics[skipped_names[0]]._input_requirements.describe_missing_inputs(available_names)
            warning += f" The ground truth lacks {missing_inputs}, so these are skipped: {', '.join(skipped_names)}."
            if "corr_a" not in input_names:
                warning += f" {MISSING_TRUTH_ADVICE}"
        return UpdatePlan(used_inputs, map_source, warning.strip())

    def _select_map_source(self, input_names: Sequence[str]) -> tuple[MapSource | None, str]:
        """Return the source to derive `p2p21` from, if any, and a warning if that is ambiguous."""
        if self.map_from is not None:
            if missing_names := [name for name in SOURCE_INPUTS[self.map_from] if name not in input_names]:
                raise MissingInputError(
                    f"map_from={self.map_from!r} needs `{'` and `'.join(missing_names)}`, but got "
                    f"{', '.join(input_names) or 'no input'}."
                )
            return self.map_from, ""
        if any(name in input_names for name in MAP_INPUTS):
            return None, ""
        default_sources: tuple[MapSource, ...] = ("features", "fmap")
        sources = [source for source in default_sources if set(SOURCE_INPUTS[source]).issubset(input_names)]
        members_without_map = self._select_members(*input_names, *TRUTH_INPUTS)
        members_with_map = self._select_members(*input_names, *TRUTH_INPUTS, "p2p21")
        names_needing_map = [name for name in members_with_map if name not in members_without_map]
        if not sources or not names_needing_map:
            return None, ""
        if len(sources) == 1:
            return sources[0], ""
        return None, (
            "Both features and a functional map could give `p2p21`, so these are skipped: "
            f"{', '.join(names_needing_map)}. Set `map_from` to 'features', 'fmap' or 'fmap_adjoint'."
        )

    def _select_members(self, *input_names: str) -> dict[str, CorrespondenceMetric]:
        return {
            name: member
            for name, member in self.metrics.items()
            if not member._input_requirements.describe_missing_inputs(input_names)
        }

    def _compute_sums(self, batch: Batch) -> Mapping[str, Sums]:
        input_names = (*batch.input_names, *batch.vectors)
        members = self.get_or_compute(CorrespondenceEvaluator._select_members, *input_names)
        member_sums = {name: member._compute_sums(batch) for name, member in members.items()}
        sums = {}
        for key, (name, member_key) in self._sources.items():
            if name in members and (score_sums := member_sums[name].get(member_key or members[name].key or "")):
                sums[key] = score_sums
        return sums

    # From rows to a result

    def _compute_score(self, rows: GatheredState) -> dict[str, Any]:
        if self._is_function and self.key is None:  # a function has no `curves()`, so it returns the curves too
            return self._compute_report(rows, self._add_category_keys(self._sources))
        return super()._compute_score(rows)

    def _has_score(self, key: str, columns: Collection[str]) -> bool:
        _, overall_key = self._category_sources.get(key, (None, key))
        return get_column_name(overall_key) in columns

    def _compute_report(self, rows: GatheredState, keys: Collection[str], **choices: Any) -> dict[str, Any]:
        report = super()._compute_report(rows, keys, **choices)
        for index, category in enumerate(self.categories):
            overall_keys = [key for key in self._sources if f"{category}/{key}" in keys]
            if not overall_keys:
                continue
            category_rows = rows
            if rows.columns:
                row_indices = (rows.columns["category"] == index).nonzero()[:, 0]
                category_rows = replace(
                    rows, columns={name: column[row_indices] for name, column in rows.columns.items()}
                )
            scores = super()._compute_report(category_rows, overall_keys, **choices)
            report |= {f"{category}/{key}": score for key, score in scores.items()}
        return report

    def _compute_members(
        self, rows: GatheredState, members: Mapping[str, CorrespondenceMetric], average: Average | None = None, **_: Any
    ) -> dict[str, Any]:
        results: dict[str, Any] = {}
        for key, (name, member_key) in self._sources.items():
            if name in members and (not rows.columns or get_column_name(key) in rows.columns):
                score = members[name]._aggregate_column(rows, key, average)
                results[name] = score if member_key is None else results.get(name, {}) | {member_key: score}
        return results

    def _add_category_keys(self, keys: Collection[str]) -> list[str]:
        return [*keys, *(category_key for category_key, (_, key) in self._category_sources.items() if key in keys)]


def evaluate_correspondence(
    result: Any = None, *, metrics: Members | None = None, **options: Unpack[EvaluatorOptions]
) -> dict[str, Any]:
    """Several scores of one pair or batch, which share their common computations.

    Args:
        result: the inputs by name, as for `CorrespondenceEvaluator.update`.
        metrics: as for `CorrespondenceEvaluator`.
        options: more inputs, which override those in `result`; and the evaluator's options.

    Returns:
        A float64 score, or a curve, for each metric whose inputs are present.
    """
    return score_pairs(CorrespondenceEvaluator, result=result, metrics=metrics, **options)


def _extract_inputs(result: Any, known_names: Collection[str], keyword_names: Collection[str]) -> dict[str, Any]:
    """Return the known inputs of a result, or of a list of results."""
    first_item = result[0] if isinstance(result, list | tuple) and result else None
    if isinstance(first_item, Mapping) or hasattr(first_item, "to_dict"):
        pairs = [_extract_inputs(item, known_names, keyword_names) for item in result]
        for pair_index, pair in enumerate(pairs):
            if differing_names := pair.keys() ^ pairs[0].keys():
                raise ValueError(
                    f"The pairs in `result` need the same inputs, but 0 and {pair_index} differ in "
                    f"`{min(differing_names)}`."
                )
        return {name: [pair[name] for pair in pairs] for name in pairs[0]}

    fields = result.to_dict() if hasattr(result, "to_dict") else result
    if not isinstance(fields, Mapping):
        raise TypeError(
            f"`result` must be a dict or have `to_dict()`, but is a {type(result).__name__}. Pass a map as `p2p21=`."
        )
    inputs = {name: value for name, value in fields.items() if name in known_names and value is not None}
    unknown_keys = [
        key for key in fields if key not in known_names and isinstance(key, str) and fields[key] is not None
    ]
    if unknown_keys:
        absent_names = [name for name in known_names if name not in inputs and name not in keyword_names]
        names_by_spelling = {normalize_spelling(name): name for name in absent_names}
        for key in unknown_keys:
            if intended_name := names_by_spelling.get(normalize_spelling(key)):
                raise ValueError(f"`result` has the key {key!r} but no {intended_name!r}. Rename it, or leave it out.")
    return inputs
