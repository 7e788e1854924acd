"""Exposes each key of a metric's result dict as a `Metric`, for Lightning's `log_dict` and for `MetricTracker`.

Lightning needs a registered submodule for each key. At the end of an epoch it calls `compute` on each, and then
`reset`. All views of one metric read a single computation.
"""

import math
import operator
from typing import TYPE_CHECKING, Any, SupportsIndex, override

import torch
from torch import Tensor

from torch_corrmetrics._metric.torch_modes import disable_torch_modes
from torch_corrmetrics._metric.torchmetrics_compat import StatelessMetric, set_direction

if TYPE_CHECKING:
    from torch_corrmetrics._metric.base import TableMetric


class ResultCache:
    """The latest result of `owner`, valid until the rows of any rank change."""

    def __init__(self, owner: "TableMetric") -> None:
        self.owner = owner
        self._was_read = False  # since `owner` last had no rows
        self.invalidate()

    def invalidate(self) -> None:
        """Discard the result, because the rows of this rank have changed."""
        self._scores: dict[str, Tensor] | None = None
        self._is_validated = False
        self._was_read = self._was_read and bool(self.owner._get_first_batch())

    @property
    def has_grown_since_read(self) -> bool:
        """Whether rows were added to rows that had already been scored."""
        return self._was_read and self._scores is None

    def get_score(self, key: str) -> Tensor:
        """Return one entry of the result, or NaN if the result lacks `key`.

        The ranks validate their caches together, once for each key that the result has. A rank without data cannot
        know those keys, and requests all. So a validation that an absent key started serves the next key too.
        """
        if self._scores is None or key in self._scores:
            if not self._is_validated and self._is_stale_on_any_rank():
                self._scores = self.owner.compute()
            assert self._scores is not None
            self._is_validated = key not in self._scores
            self._was_read = bool(self.owner._get_first_batch())
        if key in self._scores:
            return self._scores[key].clone()
        return torch.tensor(math.nan, device=self.owner.device)

    @disable_torch_modes
    def _is_stale_on_any_rank(self) -> bool:
        return any(self.owner._get_compute_communicator().gather_json(self._scores is None))


class ResultKeyView(StatelessMetric):
    """A read-only view of one key of a metric's result."""

    def __init__(self, cache: ResultCache, key: str) -> None:
        super().__init__()
        self.cache = cache
        self.key = key
        set_direction(self, cache.owner._get_direction(key))

    @override
    def update(self, *args: Any, **kwargs: Any) -> None:
        name = type(self.cache.owner).__name__
        raise TypeError(f"{self.key!r} is a read-only view of one result of {name}. Call `update()` on the {name}.")

    @override
    def compute(self) -> Tensor:
        return self.cache.get_score(self.cache.owner._format_key(self.key))

    @override
    def reset(self) -> None:
        self.cache.owner.reset()

    @override
    def extra_repr(self) -> str:
        return self.key

    @override
    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return operator.methodcaller("_get_result_view", self.key), (self.cache.owner,)


class CollectionMember(ResultKeyView):
    """One key of `as_collection()`. The first member passes each batch to the metric, and holds it as a submodule."""

    def __init__(self, cache: ResultCache, key: str, is_first: bool) -> None:
        super().__init__(cache, key)
        self.metric = cache.owner if is_first else None

    @override
    def update(self, *args: Any, **kwargs: Any) -> None:
        if self.metric is not None:
            self.metric.update(*args, **self.metric._filter_kwargs(**kwargs))

    @override
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.metric is not None:
            self.metric(*args, **self.metric._filter_kwargs(**kwargs))
        owner: Any = self.cache.owner
        self._forward_cache = owner._forward_cache.get(owner._format_key(self.key), torch.tensor(math.nan))
        return self._forward_cache

    @override
    def persistent(self, mode: bool = False) -> None:
        self.cache.owner.persistent(mode)

    @override
    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        create_member = operator.methodcaller("_create_collection_member", self.key, self.metric is not None)
        return create_member, (self.cache.owner,)
