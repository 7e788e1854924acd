"""Plots of the curves of several methods."""

from typing import Any

from torch_corrmetrics._metric.plotting import Picture, draw_curves, flatten_results


def pck_curves(curves: Any, ax: Any = None) -> Picture:
    """Draw the fraction of correct matches against the error threshold.

    Args:
        curves: a result of `PCKCurve` or `pck_curve`, or a dict of them by method name.
        ax: the axes to draw on.
    """
    return draw_curves(_validate_curves(curves, field="pck", function_name="pck_curve"), ax)


def rnx_curves(curves: Any, ax: Any = None) -> Picture:
    """Draw `R_NX` against the neighbourhood size, on the logarithmic axis over which `RNXAUC` is the mean height.

    Args:
        curves: a result of `CoRankingCurve` or `co_ranking_curve`, or a dict of them by method name.
        ax: the axes to draw on.
    """
    return draw_curves(_validate_curves(curves, field="r_nx", function_name="co_ranking_curve"), ax)


def _validate_curves(curves: Any, field: str, function_name: str) -> dict[str, Any]:
    """Return the curves by legend label. Raise unless each has `field`."""
    curves_by_label = flatten_results(curves)
    if not curves_by_label or not all(hasattr(curve, field) for curve in curves_by_label.values()):
        raise TypeError(
            f"`curves` must be a result of `{function_name}`, or a dict of them, but got {str(curves)[:80]}."
        )
    return curves_by_label
