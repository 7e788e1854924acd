"""Draws the result of a metric. The `plot` package and the Lightning callback use these axes and curves too."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from torch_corrmetrics._extras import import_optional
from torch_corrmetrics._metric.inputs import as_tensor
from torch_corrmetrics._metric.results import is_curve

type Picture = tuple[Any, Any]  # matplotlib's figure and axes

MAX_LEGEND_ENTRIES = 20
MAX_INSET_LEGEND_ENTRIES = 12  # a longer legend stands beside the axes
COLOR_CYCLE_LENGTH = 10  # of matplotlib's default colors
LINE_STYLES = ("solid", "dashed")  # one for each pass through the color cycle
# A curve is drawn as its last field against its first. These are the axis settings, by the name of the last field.
CURVE_AXES: dict[str, dict[str, Any]] = {
    "pck": {"xlabel": "error threshold", "ylabel": "share of matches within it (PCK)", "ylim": (0, 1.02)},
    "r_nx": {"xlabel": "neighbourhood size k", "ylabel": "$R_{NX}(k)$", "xscale": "log"},
    "fraction": {"xlabel": "conformal distortion", "ylabel": "fraction of faces within it", "ylim": (0, 1.02)},
}


def get_or_create_axes(ax: Any, **figure_options: Any) -> Any:
    """Return `ax`, or the axes of a new pyplot figure if it is None."""
    if ax is not None:
        return ax
    _, ax = import_optional("matplotlib.pyplot", "plot").subplots(layout="constrained", **figure_options)
    return ax


def create_offscreen_figure(width: float, height: float) -> Any:
    """Return a figure that is not registered with pyplot, so it needs no display and no closing."""
    figure = import_optional("matplotlib.figure", "plot").Figure((width, height), layout="constrained")
    figure.get_layout_engine().set(wspace=0.06, w_pad=0.08, h_pad=0.08)
    import_optional("matplotlib.backends.backend_agg", "plot").FigureCanvasAgg(figure)
    return figure


def as_numpy(name: str, value: Any) -> np.ndarray:
    """Return the input `name` as a float64 array. It may share the caller's memory."""
    return as_tensor(name, value).cpu().double().numpy()


def escape_mathtext(text: object) -> str:
    """Escape a user's text, so that matplotlib does not parse it as a formula."""
    return str(text).replace("$", r"\$")


def _format_label(key: object) -> str:
    """Return a user's key as a legend label. Matplotlib omits a label that starts with an underscore."""
    label = escape_mathtext(key)
    return f" {label}" if label.startswith("_") else label


def _select_line_style(position: int) -> str:
    return LINE_STYLES[position // COLOR_CYCLE_LENGTH % len(LINE_STYLES)]


def apply_style(ax: Any, **settings: Any) -> Picture:
    """Apply `settings` and the style that all charts share."""
    ax.set(axisbelow=True, **settings)
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(color="0.9")
    _, labels = ax.get_legend_handles_labels()
    if 0 < len(labels) <= MAX_INSET_LEGEND_ENTRIES:
        ax.legend(frameon=False)
    elif 0 < len(labels) <= MAX_LEGEND_ENTRIES:
        ax.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5), fontsize="small")
    return ax.figure, ax


def add_colorbar(mappable: Any, ax: Any, label: str, **options: Any) -> None:
    """Draw the color scale of `mappable` beside `ax`."""
    bar = ax.figure.colorbar(mappable, ax=ax, label=label, shrink=0.75, panchor=False, **options)
    bar.outline.set_visible(False)


def draw_result(metric: Any, value: Any, ax: Any) -> Picture:
    """Draw a result, or a list of results as steps: curves as lines, and per-sample values as histograms."""
    if isinstance(value, Mapping) and not value and hasattr(metric, "curves"):
        value = metric.curves()  # all metrics of this evaluator are curves
    leaves = flatten_results(value)
    if not leaves:
        raise ValueError(f"`val` must be a result or a list of results, but is the empty {value!r}.")
    if any(map(is_curve, leaves.values())):
        return draw_curves(leaves, ax)
    arrays = {label: as_numpy("val", leaf) for label, leaf in leaves.items()}
    if any(array.ndim for array in arrays.values()):
        return draw_histograms(arrays, ax, type(metric).__name__)
    if isinstance(value, Mapping):
        return _draw_bars(arrays, ax)
    if _is_result_list(value) and isinstance(value[0], Mapping):
        return _draw_steps(value, ax)
    scores = [as_tensor("val", leaf) for leaf in leaves.values()]
    _, ax = metric._plot(scores if _is_result_list(value) else scores[0], get_or_create_axes(ax))
    return ax.figure, ax


def flatten_results(value: Any, label: str = "") -> dict[str, Any]:
    """Return the scalars, vectors and curves within nested dicts and lists, keyed by a label for the legend."""
    if isinstance(value, Mapping):
        children = [(_format_label(key), child) for key, child in value.items()]
    elif _is_result_list(value):
        children = [(f"step {step}", child) for step, child in enumerate(value)]
    else:
        return {label: value}
    leaves: dict[str, Any] = {}
    for key, child in children:
        leaves |= flatten_results(child, f"{label}, {key}" if label else key)
    return leaves


def draw_curves(curves: Mapping[str, Any], ax: Any) -> Picture:
    """Draw curves of one type. A curve with one row per pair gets a faint line for each row, all in one color."""
    kinds = {curve._fields if is_curve(curve) else type(curve).__name__ for curve in curves.values()}
    fields = next(iter(kinds), "")
    if len(kinds) != 1 or isinstance(fields, str):
        raise ValueError(f"All curves in `val` must have the same type, but got {sorted(map(str, kinds))}.")
    ax = get_or_create_axes(ax)
    for position, (label, curve) in enumerate(curves.items()):
        x = as_numpy(fields[0], curve[0])
        y = np.atleast_2d(as_numpy(fields[-1], curve[-1]))
        ax.update_datalim([(x[0], 0), (x[-1], 1)])  # an undefined curve gets these limits too
        style: dict[str, Any] = {"linewidth": 2} if len(y) == 1 else {"linewidth": 1, "alpha": 0.5}
        style["linestyle"] = _select_line_style(position)
        if len(y):
            (first_line,) = ax.plot(x, y[0], label=label, **style)
        if len(y) > 1:
            ax.plot(x, y[1:].T, color=first_line.get_color(), **style)
    ax.margins(x=0)
    if ax.get_xscale() == "linear":
        ax.locator_params("x", nbins=5)
    ax.autoscale_view()
    return apply_style(ax, **CURVE_AXES.get(fields[-1], {"xlabel": fields[0], "ylabel": fields[-1]}))


def draw_histograms(arrays: Mapping[str, np.ndarray], ax: Any, xlabel: str, ylabel: str = "count") -> Picture:
    """Draw the finite values of each vector over common bins, and each scalar as a vertical line."""
    ax = get_or_create_axes(ax)
    finite_values = {label: array[np.isfinite(array)] for label, array in arrays.items()}
    edges = _compute_bin_edges(np.concatenate(list(finite_values.values())))
    for label, values in finite_values.items():
        if arrays[label].ndim:
            ax.hist(values, edges, label=label, histtype="stepfilled", alpha=0.5 if len(arrays) > 1 else 0.85)
        elif len(values):
            ax.axvline(values[0], color="0.2", linestyle="--", label=label)
    return apply_style(ax, xlabel=xlabel, ylabel=ylabel)


def _compute_bin_edges(values: np.ndarray) -> np.ndarray:
    bin_count = min(max(math.isqrt(len(values)), 5), 60)
    mean = values.mean() if len(values) else 0.0
    if len(values) and np.ptp(values) > 1e-9 * abs(mean):
        return np.histogram_bin_edges(values, bin_count)
    half_width = 0.5 + abs(mean) / 2  # values that differ only by rounding span too small a range for the bins
    return np.histogram_bin_edges(values, bin_count, (mean - half_width, mean + half_width))


def _draw_bars(scores: Mapping[str, np.ndarray], ax: Any) -> Picture:
    ax = get_or_create_axes(ax)
    values = np.array(list(scores.values()))
    bars = ax.barh(list(scores), np.where(np.isfinite(values), values, 0), height=0.6)
    ax.bar_label(bars, [f"{value:.4g}" for value in values], padding=3)
    ax.set_xscale(**_select_scale(values))
    ax.margins(x=0.25)
    ax.yaxis.set_inverted(True)
    apply_style(ax)
    ax.grid(visible=False, axis="y")
    return ax.figure, ax


def _draw_steps(results: Sequence[Mapping[str, Any]], ax: Any) -> Picture:
    ax = get_or_create_axes(ax)
    keys = list(dict.fromkeys(key for result in results for key in result))
    values = np.array([[float(result.get(key, math.nan)) for key in keys] for result in results])
    for position, key in enumerate(keys):
        ax.plot(values[:, position], marker="o", linestyle=_select_line_style(position), label=_format_label(key))
    ax.set_yscale(**_select_scale(values))
    ax.locator_params("x", integer=True)
    apply_style(ax, xlabel="Step")
    ax.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    return ax.figure, ax


def _select_scale(values: np.ndarray) -> dict[str, Any]:
    """Most scores lie within ±1. A logarithmic scale beyond that keeps them readable beside a large score."""
    magnitudes = np.abs(values[np.isfinite(values)])
    if len(magnitudes) and magnitudes.min() <= 1 and magnitudes.max() > 10:
        return {"value": "symlog", "linthresh": 1, "linscale": 2}
    return {"value": "linear"}


def _is_result_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and not is_curve(value)
