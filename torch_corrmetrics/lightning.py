"""A Lightning callback that sends curves to TensorBoard or Weights & Biases."""

import importlib
import importlib.util
import warnings
from typing import Any

import numpy as np

from torch_corrmetrics._extras import import_optional
from torch_corrmetrics._metric import plotting
from torch_corrmetrics._metric.base import TableMetric

__all__ = ["LogCurves"]


def _get_callback_bases() -> tuple[type, ...]:
    """Lightning is distributed under two names, and the trainer of each accepts only its own `Callback`."""
    names = [
        name for name in ("lightning.pytorch", "pytorch_lightning") if importlib.util.find_spec(name.split(".")[0])
    ]
    modules = [importlib.import_module(name) for name in names] or [import_optional("lightning.pytorch", "lightning")]
    return tuple(dict.fromkeys(module.Callback for module in modules))


class LogCurves(*_get_callback_bases()):  # type: ignore[misc]
    """After each validation or test run, log a picture of every curve that the run updated.

    The curves are those of the module's `PCKCurve` and `CoRankingCurve` metrics, alone, in a `MetricCollection` or in
    an evaluator. They cover all ranks, and go to every TensorBoard or W&B logger as `val/<attribute>` or
    `test/<attribute>`. The sanity check logs nothing.

    A curve cannot pass through `self.log`, so Lightning never resets it. This callback resets the metrics whose curves
    a run updated, when the next run starts. Until then the module may use them, or reset them itself.
    """

    def __init__(self) -> None:
        import_optional("matplotlib", "plot")  # fail now, rather than after an epoch
        self._initial_update_counts: dict[str, int] | None = None  # by metric, before the run's first batch
        self._updated_names: list[str] = []

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        for name, metric in _find_curve_metrics(pl_module).items():
            if name in self._updated_names:
                metric.reset()
        self._initial_update_counts = None
        self._updated_names = []

    def on_validation_batch_start(self, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        if self._initial_update_counts is None:  # not earlier: the module's own hooks may reset its metrics
            self._initial_update_counts = {
                name: metric.update_count for name, metric in _find_curve_metrics(pl_module).items()
            }

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        # Lightning calls this before the module's hook of the same name, and before it resets the logged metrics.
        metrics = _find_curve_metrics(pl_module)
        initial_counts = self._initial_update_counts
        self._updated_names = [
            name
            for name, metric in metrics.items()
            if trainer.strategy.reduce_boolean_decision(  # a rank that saw no data must still join the others
                initial_counts is not None and metric.update_count != initial_counts.get(name, 0), all=False
            )
        ]
        if trainer.sanity_checking:
            return
        loggers = [logger for logger in trainer.loggers if _has_class_name(logger, "TensorBoardLogger", "WandbLogger")]
        if not metrics or not loggers:
            reason = "the trainer has no TensorBoard or W&B logger" if metrics else "the module has no curve metric"
            warnings.warn(f"LogCurves has nothing to do: {reason}.", stacklevel=2)
            return
        for name in self._updated_names:
            for tag, curve in _compute_curves(name, metrics[name]).items():  # on every rank, since they share the work
                if trainer.is_global_zero:
                    _log_curve(loggers, f"{'test' if trainer.testing else 'val'}/{tag}", curve, trainer.global_step)

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_test_epoch_end = on_validation_epoch_end


def _find_curve_metrics(module: Any) -> dict[str, Any]:
    """Return the curve metrics of `module`, and its evaluators that have any, by attribute name."""
    metrics: dict[str, Any] = {name: child for name, child in module.named_modules() if isinstance(child, TableMetric)}
    return {
        name: metric
        for name, metric in metrics.items()
        if not any(name.startswith(f"{owner}.") for owner in metrics)
        and any(member.is_curve for member in (metric.metrics.values() if hasattr(metric, "curves") else [metric]))
    }


def _compute_curves(name: str, metric: Any) -> dict[str, Any]:
    if hasattr(metric, "curves"):
        return {f"{name}/{key}": curve for key, curve in metric.curves().items()}
    return {name: metric.compute()}


def _log_curve(loggers: list[Any], tag: str, curve: Any, step: int) -> None:
    figure = plotting.create_offscreen_figure(5, 3.75)
    plotting.draw_curves({"": curve}, figure.subplots())
    figure.canvas.draw()
    image = np.array(figure.canvas.buffer_rgba())[..., :3]
    for logger in loggers:
        if _has_class_name(logger, "TensorBoardLogger"):
            logger.experiment.add_image(tag, image, step, dataformats="HWC")
        else:
            logger.log_image(tag, [image], step=step)


def _has_class_name(logger: Any, *class_names: str) -> bool:
    # By name, since the logger may come from either package. Reading its `experiment` would start a run.
    return any(base.__name__ in class_names for base in type(logger).__mro__)
