"""Every override of a private member of `torchmetrics.Metric` or `torch.nn.Module`.

Check this module against the source of torchmetrics before raising its upper version bound.
"""

import inspect
import math
import traceback
from collections.abc import Callable, Sequence
from functools import wraps
from typing import TYPE_CHECKING, Any, Self, cast, override

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors
from torchmetrics.utilities.exceptions import TorchMetricsUserError
from torchmetrics.wrappers import BootStrapper

from torch_corrmetrics._distributed import process_groups
from torch_corrmetrics._metric import composition, pickling, state
from torch_corrmetrics._metric.inputs import CPU
from torch_corrmetrics._metric.torch_modes import disable_torch_modes

if TYPE_CHECKING:
    from torch_corrmetrics._metric.base import TableMetric


def set_direction(metric: Metric, higher_is_better: bool | None) -> None:
    """Set `higher_is_better` on an instance, which `Metric.__setattr__` refuses."""
    vars(metric)["higher_is_better"] = higher_is_better


def _check_not_bootstrapped(metric: Metric) -> None:
    """Raise if `BootStrapper` is copying `metric`. It offers no hook, so only the call stack reveals it."""
    frames = traceback.walk_stack(inspect.currentframe())
    if any(frame.f_code is BootStrapper.__init__.__code__ for frame, _ in frames):
        raise TypeError(
            f"BootStrapper repeats rows, which biases {type(metric).__name__}: a repeated sample is its own nearest "
            "neighbor, and is on both sides of a split. For the error of `n_queries`, use `standard_error()`."
        )


@composition.override_operators
class TorchmetricsAdapter(Metric):
    """Redirects the internals of `torchmetrics.Metric` to `TableMetric`, its only direct subclass.

    Args:
        columns: the names of the states, each a list of tensors.
        kwargs: the options of `torchmetrics.Metric`.
    """

    def __init__(self, columns: Sequence[str], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._columns = tuple(columns)
        # MetricCollection groups metrics whose states are equal after the first update, whatever their options, and
        # then updates only one of each group. NaN equals nothing. It comes first, since some versions compare only
        # the first state.
        self.add_state("_unequal", torch.tensor(math.nan, device=CPU))
        for name in self._columns:
            self.add_state(name, [], dist_reduce_fx="cat")

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if pickling.is_package_object(cls) and "__init__" in vars(cls):
            cls.__init__ = pickling.record_construction(cls.__init__)  # type: ignore[method-assign]

    @property
    def _metric(self) -> "TableMetric":
        return cast("TableMetric", self)

    @override
    def _wrap_update(self, update: Callable[..., None]) -> Callable[..., None]:
        @wraps(update)
        def update_and_count(*args: Any, **kwargs: Any) -> None:
            if self._is_synced:
                raise TorchMetricsUserError("The metric is synced, so this update would be lost. Call unsync() first.")
            update(*args, **kwargs)
            self._update_count += 1

        return disable_torch_modes(update_and_count)

    @override
    def _wrap_compute(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        # No cache: a rank that answered from its cache would leave the other ranks waiting.
        return disable_torch_modes(compute)

    @override
    def _filter_kwargs(self, **kwargs: Any) -> dict[str, Any]:
        composition.check_updated_once(self)
        return self._metric._select_update_inputs(**kwargs)

    @override
    def _copy_state_dict(self) -> dict[str, Any]:
        # `sync` saves this for `unsync`. Stored tensors are never modified, so copying the lists is enough.
        return {name: list(getattr(self, name)) for name in self._columns}

    @override
    @disable_torch_modes
    def _sync_dist(self, dist_sync_fn: Any = None, process_group: Any = None) -> None:
        if dist_sync_fn is gather_all_tensors:  # `sync` substitutes this for None
            dist_sync_fn = None
        group = process_group or self.process_group
        communicator = process_groups.create_communicator(group, dist_sync_fn, self.device)
        with communicator.propagate_errors():
            columns, shard_count = self._metric._gather_state(communicator)
        self._metric._replace_batches([columns])
        self._synced_shard_count = shard_count

    @override
    @disable_torch_modes
    def _reduce_states(self, incoming_state: dict[str, Any]) -> None:
        if "index" not in incoming_state or not incoming_state.keys() <= {*self._columns, *self._defaults}:
            raise ValueError(f"The state to merge must have {list(self._columns)}, but has {list(incoming_state)}.")
        batches = state.parse_batches(self._metric, incoming_state)
        for batch in batches:
            self._metric._append(batch)
        self._update_count += bool(batches)

    @override
    @disable_torch_modes
    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        names = [name for name in (*self._columns, *state.METADATA_KEYS) if prefix + name in state_dict]
        state.load_state(self._metric, {name: state_dict.pop(prefix + name) for name in names})
        super()._load_from_state_dict(state_dict, prefix, *args)

    @override
    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        """Follow a move to another device, but never a change of dtype."""
        torch.nn.Module._apply(self, fn)
        self._device = fn(torch.zeros(1, device=self.device)).device
        for name in self._columns:
            setattr(self, name, [part.to(self._metric._work_device) for part in getattr(self, name)])
        return self

    @override
    def __setattr__(self, name: str, value: Any) -> None:
        # A compute group of a MetricCollection assigns one list to all its metrics, and each would append to it.
        is_column = isinstance(value, list) and name in vars(self).get("_columns", ())
        super().__setattr__(name, list(value) if is_column else value)

    @override
    def __getnewargs__(self) -> tuple[()]:
        return ()  # torchmetrics returns the characters of `str(self)`

    @override
    def __getstate__(self) -> dict[str, Any]:
        if self._metric._rows_are_samples:
            _check_not_bootstrapped(self)
        return pickling.create_pickle_state(self._metric)

    @override
    @disable_torch_modes
    def __setstate__(self, pickled: dict[str, Any]) -> None:
        pickling.restore_pickle_state(self._metric, pickled)

    @override
    def __hash__(self) -> int:
        return id(self)  # torchmetrics hashes every stored batch, whenever a module tree is traversed


class StatelessMetric(Metric):
    """A metric that reads another metric's result, so it needs neither a result cache nor a sync."""

    full_state_update = False

    @override
    def _wrap_compute(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        return compute

    @override
    def _filter_kwargs(self, **kwargs: Any) -> dict[str, Any]:
        return kwargs  # the other metric selects its inputs
