"""Arithmetic on metrics, such as `2 * t * c / (t + c)`, in which torchmetrics would update `t` and `c` twice."""

import inspect
import operator
import traceback
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any, SupportsIndex, override

from torch import Tensor
from torchmetrics import Metric
from torchmetrics.metric import CompositionalMetric

_REFLECTABLE_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_OTHER_OPERATORS = ("eq", "ne", "lt", "le", "gt", "ge", "abs", "neg", "pos", "invert", "getitem")
_TORCHMETRICS_UPDATE_CODE = (CompositionalMetric.update.__code__, CompositionalMetric.forward.__code__)


def override_operators[T: type[Metric]](metric_class: T) -> T:
    """Make the operators of `metric_class` return a `ComposedMetric`."""
    reflected_operators = [f"r{name}" for name in _REFLECTABLE_OPERATORS]
    for name in (*_REFLECTABLE_OPERATORS, *reflected_operators, *_OTHER_OPERATORS):
        setattr(metric_class, f"__{name}__", _wrap_operator(getattr(Metric, f"__{name}__")))
    return metric_class


def _wrap_operator(method: Callable[..., CompositionalMetric]) -> Callable[..., "ComposedMetric"]:
    @wraps(method)
    def compose(metric: Metric, *operands: Any) -> "ComposedMetric":
        composition: Any = method(metric, *operands)
        composed = ComposedMetric(composition.op, composition.metric_a, composition.metric_b)
        composed._operation = (getattr(metric, method.__name__), *operands)
        return composed

    return compose


@override_operators
class ComposedMetric(CompositionalMetric):
    """A composition that updates and computes each of its metrics once, however often they occur in it."""

    _operation: tuple[Any, ...] = ()  # the bound operator and its operand; unknown in a pickle of 0.2.0

    @override
    def update(self, *args: Any, **kwargs: Any) -> None:
        for metric in self._get_distinct_metrics():
            metric.update(*args, **metric._filter_kwargs(**kwargs))

    @override
    def compute(self) -> Any:
        return _evaluate(self, {id(metric): metric.compute() for metric in self._get_distinct_metrics()})

    @override
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        scores = {
            id(metric): metric(*args, **metric._filter_kwargs(**kwargs)) for metric in self._get_distinct_metrics()
        }
        self._forward_cache = None if any(score is None for score in scores.values()) else _evaluate(self, scores)
        return self._forward_cache

    @override
    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Pickle the operation instead of this private class."""
        if not self._operation:
            return super().__reduce_ex__(protocol)
        # A tensor operand is a buffer, which `to` may have replaced.
        buffer = next(self.buffers(recurse=False), None)
        operation = tuple(
            buffer if isinstance(term, Tensor) and buffer is not None else term for term in self._operation
        )
        return operator.call, operation

    def _get_distinct_metrics(self) -> list[Metric]:
        return list({id(metric): metric for metric in _iterate_metrics(self)}.values())


def check_updated_once(metric: Metric) -> None:
    """Raise if the caller is one of torchmetrics' own compositions, and `metric` occurs in it more than once.

    Python asks the left operand to build a composition. If that is always another library's metric, the result is no
    `ComposedMetric`, and only the call stack reveals it.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code not in _TORCHMETRICS_UPDATE_CODE:
            continue
        if sum(operand is metric for operand in _iterate_metrics(frame.f_locals["self"])) > 1:
            name = type(metric).__name__
            raise ValueError(
                f"{name} occurs more than once in a CompositionalMetric, so `update()` would add each batch more than "
                f"once. Make {name} the left operand: `x * other / (x + other)`."
            )


def _iterate_metrics(term: Any) -> Iterator[Metric]:
    if isinstance(term, CompositionalMetric):
        yield from _iterate_metrics(term.metric_a)
        yield from _iterate_metrics(term.metric_b)
    elif isinstance(term, Metric):
        yield term


def _evaluate(term: Any, scores: dict[int, Any]) -> Any:
    """Return the value of `term`, given the score of each metric by its `id`."""
    if isinstance(term, CompositionalMetric):
        operands = [operand for operand in (term.metric_a, term.metric_b) if operand is not None]
        return term.op(*(_evaluate(operand, scores) for operand in operands))
    return scores[id(term)] if isinstance(term, Metric) else term
