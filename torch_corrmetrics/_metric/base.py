"""The base class of every metric: inputs become rows of a table, and the rows of all ranks become a result."""

import inspect
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, override

import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection

from torch_corrmetrics._distributed import process_groups
from torch_corrmetrics._distributed.communicator import LOCAL_COMMUNICATOR, Communicator, ProcessGroupCommunicator
from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._metric import keywords, plotting, row_names, state, table
from torch_corrmetrics._metric.gathering import gather_rows
from torch_corrmetrics._metric.inputs import CPU, as_indices, as_tensor, check_choice, get_work_device, unwrap_tensors
from torch_corrmetrics._metric.options import Backend
from torch_corrmetrics._metric.pickling import Construction
from torch_corrmetrics._metric.result_views import CollectionMember, ResultCache, ResultKeyView
from torch_corrmetrics._metric.results import (
    TooFewSamplesError,
    UndefinedScoreError,
    convert_result,
    warn_once_per_cause,
    warn_undefined,
)
from torch_corrmetrics._metric.table import Table
from torch_corrmetrics._metric.torch_modes import disable_torch_modes
from torch_corrmetrics._metric.torchmetrics_compat import TorchmetricsAdapter, set_direction
from torch_corrmetrics._metric.update_log import UpdateLog, derive_update_log


@dataclass(frozen=True)
class GatheredState:
    """The read-only rows that a metric scores: those of all ranks, each sample once, in `index` order.

    Attributes:
        columns: empty if there are no rows. Holds "index" if that was passed.
        device: where the columns are.
        context: for the engine's operations.
        shard_count: the number of ranks that contributed different rows.
        raises_on_too_few_samples: whether too few samples are an error, as in a function, rather than NaN.
    """

    columns: Table
    device: torch.device
    context: ExecutionContext
    shard_count: int = 1
    raises_on_too_few_samples: bool = False

    def __len__(self) -> int:
        return table.count_rows(self.columns)


class TableMetric(TorchmetricsAdapter):
    """A metric whose state is a table with one row per sample or shape pair.

    A subclass's `update` passes its inputs by name to `_store_batch`. `_convert_batch` turns them into rows, and
    `_compute_score` turns the rows of all ranks into a result.

    Attributes:
        higher_is_better: the direction of the score; None if it has none.
        result_keys: if the result is a dict, the keys that it can have: a tuple, or a dict of each key's direction.
        is_curve: whether the result is a curve, which is a named tuple.

    Args:
        columns: the names of the columns besides `index`. They are keys of `state_dict`, so they must not change.
        validate_args: `False` skips the checks that wait for the device.
        key: return only this entry of a result that is a dict.
        backend: the backend of the engine's operations.
        progress: whether a long computation shows a progress bar on a terminal.
        prefix: prepended to each key of a result that is a dict.
        postfix: appended to each such key.
        kwargs: the options of `torchmetrics.Metric`. Results are never cached.
    """

    is_differentiable = False
    full_state_update = False
    result_keys: Collection[str] = ()
    is_curve = False

    _rows_are_samples = True  # False for shape pairs, whose scores do not depend on the other rows
    _identifying_columns: Sequence[str] = ()  # compared to find replicas and padding; the most reliable comes first
    _sample_columns: Sequence[str] = ()  # the first of these that is present identifies a sample by itself
    _optional_columns: Collection[str] = ()  # dropped, rather than refused, if only some batches have them
    _construction: Construction

    def __init__(
        self,
        columns: Sequence[str],
        *,
        validate_args: bool = True,
        key: str | None = None,
        backend: Backend = "auto",
        progress: bool = True,
        prefix: str | None = None,
        postfix: str | None = None,
        _is_function: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__((*columns, "index"), **kwargs)
        check_choice("validate_args", validate_args, (True, False))
        check_choice("progress", progress, (True, False))
        check_choice("backend", backend, Backend)
        if key is not None and self.result_keys:
            check_choice("key", key, self.result_keys)
            set_direction(self, self._get_direction(key))
        self.validate_args = validate_args
        self.key = key
        self.backend = backend
        self.progress = progress
        self._set_affixes(prefix, postfix)
        self._is_function = _is_function
        self._update_log = UpdateLog()  # recorded only under a row limit
        self._origins: list[state.CheckpointShard] = []  # of the rows that were loaded from a `state_dict`
        self._synced_shard_count = 1
        self._forward_batches: list[Table] | None = None  # during `forward`, the batches that `update` stores
        self._result_cache = ResultCache(self)
        if self.result_keys and key is None and not _is_function:
            # A list, since a `ModuleDict` refuses keys such as "pck@0.1".
            views = [ResultKeyView(self._result_cache, result_key) for result_key in self.result_keys]
            self._entries: Any = torch.nn.ModuleList(views)

    # Hooks for subclasses

    @abstractmethod
    def _convert_batch(self, inputs: Mapping[str, Any]) -> Table:
        """Validate the inputs of `update` other than `index`, and return their rows, which may share their memory."""

    @abstractmethod
    def _compute_score(self, rows: GatheredState) -> Any:
        """Return the result for `rows`, which may be empty, or raise `UndefinedScoreError`."""

    def _get_present_keys(self, columns: Collection[str]) -> Collection[str]:
        """Return the `result_keys` that a table with these columns has a score for."""
        return self.result_keys

    def _make_undefined_result(self, nan: Tensor, rows: GatheredState) -> Any:
        """Return a result of the usual form in which every score is `nan`."""
        keys = self._get_present_keys(rows.columns) if self.key is None else [self.key]
        return dict.fromkeys(keys, nan) if keys else nan

    @classmethod
    def _get_input_names(cls, options: Mapping[str, Any]) -> Sequence[str]:
        """Return the keywords that `update` takes in a metric with these `options`."""
        return _get_update_parameters(cls)

    def _select_update_inputs(self, **kwargs: Any) -> dict[str, Any]:
        """Drop the keywords meant for other metrics of a `MetricCollection`, but refuse a misspelled one."""
        input_names = self._get_input_names(vars(self))
        keywords.check_keyword_spelling(kwargs, input_names, f"{type(self).__name__}.update")
        return {name: value for name, value in kwargs.items() if name in input_names}

    def _describe_column(self, column: str, other_columns: Collection[str]) -> str:
        """For an error message, name the user's input behind a `column` that is missing from `other_columns`."""
        return f"`{column}`"

    def _get_row_limit(self, columns: Collection[str]) -> int | None:
        """Return the size of the subset that `_store` keeps, or None if it keeps every row.

        On several ranks, `_store` must also keep the first and the latest update whole.
        """
        return None

    def _store(self, batch: Table) -> None:
        """Store a copy of a batch whose layout matches the stored rows."""
        for name, column in table.copy(batch).items():
            getattr(self, name).append(column)

    def _parse_state(self, saved_state: Mapping[str, Any]) -> Table:
        """Return the rows of a loaded or merged state."""
        return state.parse_columns(saved_state, self._columns, self._work_device)

    # The public interface

    @override
    def compute(self) -> Any:
        """Return the score of all the data seen on all ranks."""
        return self._compute_synchronized(self._compute_or_nan)

    @override
    @disable_torch_modes
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Add a batch, and return the score of that batch alone."""
        communicator = self._get_communicator(self.dist_sync_on_step)
        self._forward_cache = None
        with communicator.propagate_errors():
            batches: list[Table] = []
            self._forward_batches = batches
            try:
                self.update(*args, **kwargs)
            finally:
                self._forward_batches = None
            names = batches[0] if batches else ()
            local_rows = {name: table.concatenate([batch[name] for batch in batches]) for name in names}
            columns, shard_count = gather_rows(self, local_rows, communicator)
            result = self._compute_result(self._compute_or_nan, columns, communicator, shard_count)
        self._forward_cache = result
        for view in getattr(self, "_entries", ()):
            view._forward_cache = result.get(self._format_key(view.key))
        return result

    @override
    def reset(self) -> None:
        """Discard all stored rows."""
        self._replace_batches([])  # torchmetrics would clear the lists in place, although `Running` still holds them
        self._update_log = UpdateLog()
        self._origins = []
        super().reset()

    def items(self) -> list[tuple[str, Metric]]:
        """Return each key of the result with a metric that shows its score, for Lightning's `self.log_dict(metric)`."""
        if "_entries" not in self._modules:
            raise TypeError(f"This {type(self).__name__} does not return a dict, so log it with `self.log`.")
        # Lightning computes the scores at the end of each dataloader, but resets only after the last.
        if self._result_cache.has_grown_since_read:
            raise ValueError(
                f"This {type(self).__name__} still holds rows that were logged already, so its next scores would mix "
                "them with the new ones. Give each dataloader its own metric."
            )
        present_keys = self._get_present_keys(self._get_first_batch())
        return [(self._format_key(view.key), view) for view in self._entries if view.key in present_keys]

    def as_collection(self) -> MetricCollection:
        """Return a `MetricCollection` with one scalar metric for each key of the result, for `MetricTracker`.

        Its metrics share this metric's state and computation, and each has its own `higher_is_better`. A key whose
        inputs are absent is NaN. A "." in a key becomes "_", since torch refuses it in a module's name.
        """
        if "_entries" not in self._modules:
            raise TypeError(f"This {type(self).__name__} does not return a dict, so it needs no collection.")
        keys = {self._format_key(key).replace(".", "_"): key for key in self.result_keys}
        members: dict[str, Any] = {
            name: self._create_collection_member(keys[name], is_first=position == 0)
            for position, name in enumerate(sorted(keys))  # the order in which a MetricCollection calls them
        }
        return MetricCollection(members, compute_groups=False)

    @override
    def clone(self, prefix: str | None = None, postfix: str | None = None) -> Any:
        """Return a copy, with another `prefix` or `postfix` if one is given."""
        copy: Any = super().clone()
        copy._set_affixes(self._prefix if prefix is None else prefix, self._postfix if postfix is None else postfix)
        return copy

    @override
    def plot(self, val: Any = None, ax: Any = None) -> tuple[Any, Any]:
        """Draw a result or a list of results, by default `compute()`, and return the figure and the axes."""
        return plotting.draw_result(self, self.compute() if val is None else val, ax)

    @property
    @override
    def metric_state(self) -> dict[str, Any]:
        """The stored columns, each a list of tensors."""
        return {name: getattr(self, name) for name in self._columns}

    @override
    def merge_state(self, incoming_state: dict[str, Any] | Metric) -> None:
        """Add the rows of another metric of the same class and options, or of its `metric_state`."""
        if isinstance(incoming_state, TableMetric):
            incoming_state._check_resumable()
        super().merge_state(incoming_state)
        self._origins = self._origins + getattr(incoming_state, "_origins", [])

    @override
    def persistent(self, mode: bool = False) -> None:
        """Choose whether `state_dict` holds the stored rows."""
        self._persistent.update(dict.fromkeys(self._columns, mode))

    @override
    def state_dict(self, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> Any:
        """After `persistent(True)`, return this rank's rows, their origin, and the version of their format."""
        destination = torch.nn.Module.state_dict(self, destination=destination, prefix=prefix, keep_vars=keep_vars)
        if self._persistent["index"]:
            destination.update({prefix + name: value for name, value in state.create_state_dict(self).items()})
        return destination

    # From inputs to rows

    def _store_batch(self, /, **inputs: Any) -> None:
        """Validate the inputs of `update` and store a copy of them. Nothing is stored if validation fails."""
        batch = self._convert_indexed_batch(inputs)
        if table.count_rows(batch):
            self._append(batch)
        if self._forward_batches is not None:
            self._forward_batches.append(batch)

    def _convert_indexed_batch(self, inputs: dict[str, Any]) -> Table:
        """Return the rows of the inputs of `update`, with the column "index" if that input is given."""
        inputs = {name: unwrap_tensors(name, value) for name, value in inputs.items()}
        if self._rows_are_samples:
            row_names.check_same_order(inputs)
        index = inputs.pop("index", None)
        batch = self._convert_batch(inputs)
        if index is None or not batch:
            return batch
        ids = as_indices("index", self._convert_tensor("index", index), self.validate_args)
        row_count = table.count_rows(batch)
        if ids.numel() != row_count or ids.squeeze().ndim > 1:
            raise ValueError(f"`index` must hold one id for each of {row_count} rows, but has shape {list(ids.shape)}.")
        return batch | {"index": ids.reshape(row_count)}

    def _convert_tensor(self, name: str, value: Any) -> Tensor:
        """Return the input `name` as a tensor on `_work_device`. It may share the caller's memory."""
        tensor = as_tensor(name, value)
        self._check_device(name, tensor.device)
        device = self._work_device
        if tensor.device == device:
            return tensor
        # Pageable memory is read before `to` returns, so the caller may reuse it without a wait for the GPU.
        is_pageable = tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_pinned()
        return tensor.to(device, non_blocking=device.type == "cuda" and is_pageable)

    def _check_device(self, name: str, device: torch.device) -> None:
        if self.device.type == "cpu" and device.type != "cpu":
            raise ValueError(
                f"`{name}` is on {device}, but this {type(self).__name__} is on the CPU. Move it with `.to(device)`."
            )

    @property
    def _work_device(self) -> torch.device:
        return CPU if self.compute_on_cpu else get_work_device(self.device)

    # This rank's rows

    def _append(self, batch: Table) -> None:
        """Store a non-empty batch, or raise if its layout differs from that of the stored rows."""
        self._check_resumable()
        if first_batch := self._get_first_batch():
            layouts = {"earlier updates": table.get_layout(first_batch), "this one": table.get_layout(batch)}
            layout = table.merge_layouts(layouts, self._optional_columns, self._describe_column)
            batch = {name: batch[name] for name in layout}
            for name in first_batch.keys() - layout.keys():
                setattr(self, name, [])
        self._store(batch)
        if self._get_row_limit(batch) is not None:
            self._update_log.record_update(table.count_rows(batch), self._get_samples(batch))
        self._result_cache.invalidate()

    def _check_resumable(self) -> None:
        if not self._update_log.is_resumable:
            raise ValueError(
                "This state was saved by release 0.1.0 with `max_samples` and without `index`. It does not record how "
                "many rows it has seen, so adding rows would bias the subset. Call compute(), and then reset()."
            )

    def _replace_batches(self, batches: Sequence[Table]) -> None:
        for name in self._columns:
            setattr(self, name, [batch[name] for batch in batches if name in batch])
        self._result_cache.invalidate()

    def _get_first_batch(self) -> Table:
        return {name: parts[0] for name, parts in self.metric_state.items() if parts}

    def _get_local_rows(self) -> Table:
        return {name: table.concatenate(parts) for name, parts in self.metric_state.items() if parts}

    def _get_sample_column(self, columns: Collection[str]) -> str | None:
        """Return the name of the column that identifies samples if `columns` has no "index", else None."""
        if "index" in columns:
            return None
        return next((name for name in self._sample_columns if name in columns), None)

    def _get_samples(self, rows: Table) -> Tensor | None:
        name = self._get_sample_column(rows)
        return None if name is None else rows[name]

    # The rows of all ranks

    def _get_rank_and_world_size(self) -> tuple[int, int]:
        """Return this process's rank among those whose rows `compute` gathers, and their number."""
        if self.sync_on_compute and self.distributed_available_fn():
            return process_groups.get_rank_and_world_size(self.process_group)
        return 0, 1

    def _get_communicator(self, should_sync: bool) -> Communicator:
        if should_sync and self.distributed_available_fn():
            return process_groups.create_communicator(self.process_group, self.dist_sync_fn, self.device)
        return LOCAL_COMMUNICATOR

    def _get_compute_communicator(self) -> Communicator:
        return self._get_communicator(self.sync_on_compute and not self._is_synced)

    def _gather_state(self, communicator: Communicator) -> tuple[Table, int]:
        """Return `gather_rows` of the stored rows. The state is not modified, so a failure cannot leave it synced."""
        local_rows = self._get_local_rows()
        if self._is_synced:
            return local_rows, self._synced_shard_count
        if communicator.world_size > 1 or self._origins:
            reports = communicator.gather_json({"origins": self._origins, "has_index": "index" in local_rows})
            origins = [state.CheckpointShard(*origin) for report in reports for origin in report["origins"]]
            state.check_origins_complete(origins, any(report["has_index"] for report in reports))
        update_log = self._update_log
        if local_rows and self._get_row_limit(local_rows) is None:
            update_sizes = [len(part) for part in getattr(self, next(iter(local_rows)))]
            update_log = derive_update_log(update_sizes, self._get_samples(local_rows))
        return gather_rows(self, local_rows, communicator, update_log if update_log.seen_count else None)

    # From rows to a result

    @disable_torch_modes
    def _compute_synchronized(self, score: Callable[[GatheredState], Any]) -> Any:
        """Return `score` of the rows of all ranks. Every public method that computes a result calls this."""
        communicator = self._get_compute_communicator()
        with communicator.propagate_errors():
            columns, shard_count = self._gather_state(communicator)
            return self._compute_result(score, columns, communicator, shard_count)

    def _compute_result(
        self, score: Callable[[GatheredState], Any], columns: Table, communicator: Communicator, shard_count: int = 1
    ) -> Any:
        """Return `score` of `columns` as new tensors on this metric's device, with `prefix` and `postfix` applied."""
        if not isinstance(communicator, ProcessGroupCommunicator):  # only these ranks can share the work
            communicator = LOCAL_COMMUNICATOR
        context = ExecutionContext(self.backend, communicator, self.progress)
        with warn_once_per_cause():
            result = score(GatheredState(columns, self._work_device, context, shard_count, self._is_function))
        result = convert_result(result, self.device)
        if (self._prefix or self._postfix) and isinstance(result, dict):
            return {self._format_key(key): value for key, value in result.items()}
        return result

    def _compute_or_nan(self, rows: GatheredState, score: Callable[[GatheredState], Any] | None = None) -> Any:
        """Return `score(rows)`, by default `_compute_score`; NaN if it is undefined; and only the entry `self.key`."""
        try:
            result = (score or self._compute_score)(rows)
        except UndefinedScoreError as error:
            if rows.raises_on_too_few_samples and isinstance(error, TooFewSamplesError):
                raise ValueError(f"The score is undefined: {error}.") from None
            result = self._make_undefined_result(warn_undefined(str(error), rows.device), rows)
        if self.key is None:
            return result
        if not isinstance(result, dict) or self.key not in result:
            description = f"has the keys {list(result)}" if isinstance(result, dict) else "is not a dict"
            raise ValueError(f"`key` is {self.key!r}, but the result of {type(self).__name__} {description}.")
        return result[self.key]

    # The keys of a result

    def _get_direction(self, key: str) -> bool | None:
        """Return `higher_is_better` for one of the `result_keys`."""
        return self.result_keys[key] if isinstance(self.result_keys, Mapping) else self.higher_is_better

    def _set_affixes(self, prefix: str | None, postfix: str | None) -> None:
        if not (isinstance(prefix, str | None) and isinstance(postfix, str | None)):
            raise TypeError(f"`prefix` and `postfix` must be strings, but are {prefix!r} and {postfix!r}.")
        self._prefix = prefix or ""  # not `self.prefix`, which a MetricCollection sets for its own use
        self._postfix = postfix or ""

    def _format_key(self, key: str) -> str:
        return f"{self._prefix}{key}{self._postfix}"

    # Pickles of views call the next two methods by name, so those must not be renamed.

    def _get_result_view(self, key: str) -> ResultKeyView:
        return next(view for view in self._entries if view.key == key)

    def _create_collection_member(self, key: str, is_first: bool) -> CollectionMember:
        return CollectionMember(self._result_cache, key, is_first)


@cache
def _get_update_parameters(metric_class: type[Metric]) -> list[str]:
    _, *parameters = inspect.signature(metric_class.update).parameters.values()
    variadic_kinds = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return [parameter.name for parameter in parameters if parameter.kind not in variadic_kinds]
