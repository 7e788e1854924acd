"""The PCK figure of a shape-matching paper, with one curve per method."""

import re
from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from scipy.integrate import trapezoid

from torch_corrmetrics._extras import import_optional
from torch_corrmetrics._metric.plotting import apply_style, create_offscreen_figure, escape_mathtext
from torch_corrmetrics.cli.outputs import get_grid_shape

type Curves = Mapping[str, np.ndarray]  # each method's PCK values at the thresholds

# The Okabe–Ito palette without yellow. With the line styles, curves differ in greyscale and for colour-blind readers.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
LINE_STYLES = ("-", "--", "-.", (0, (1, 1)))
COLUMN_WIDTH_INCHES = 3.4  # of a two-column paper
PAGE_WIDTH_INCHES = 7.0
AXIS_LABEL_HEIGHT_INCHES = 0.4
MAX_PANELS_PER_ROW = 3
MIN_WRAP_CHARACTERS = 8
# Publishers reject matplotlib's default Type 3 fonts.
PAPER_STYLE = {"font.size": 8, "axes.titlesize": 9, "pdf.fonttype": 42, "ps.fonttype": 42}


def draw_curves(thresholds: np.ndarray, curves: Curves, xlabel: str, ax: Any) -> Any:
    """Draw the curves in percent, and return the legend, which gives each curve's AUC."""
    lines = []
    labels = []
    for (name, pck), color, line_style in zip(curves.items(), cycle(COLORS), cycle(LINE_STYLES), strict=False):
        lines += ax.plot(
            thresholds, 100 * pck, color=color, linestyle=line_style, linewidth=1.5, clip_on=False, zorder=3
        )
        labels.append(f"{escape_mathtext(name)} (AUC {trapezoid(pck, thresholds) / thresholds[-1]:.3f})")
    ax.locator_params("x", nbins=5)
    apply_style(ax, xlabel=xlabel, ylabel="Correspondences (%)", xlim=(0, thresholds[-1]), ylim=(0, 100))
    placeholders = ["-"] * len(lines)  # matplotlib would drop a label that starts with an underscore
    legend = ax.legend(lines, placeholders, fontsize="small", handlelength=2.6, labelspacing=0.3, edgecolor="0.85")
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)
    return legend


def save_figure(thresholds: np.ndarray, panels: Sequence[tuple[str, Curves]], xlabel: str, path: Path) -> None:
    """Save one titled subplot per panel, at the size at which the figure is printed."""
    row_count, column_count = get_grid_shape(len(panels), MAX_PANELS_PER_ROW)
    width = COLUMN_WIDTH_INCHES if column_count == 1 else PAGE_WIDTH_INCHES
    with import_optional("matplotlib", "plot").rc_context(PAPER_STYLE):
        figure = create_offscreen_figure(width, 0.9 * width / column_count * row_count)
        legends = []
        for number, (title, curves) in enumerate(panels, 1):
            ax = figure.add_subplot(row_count, column_count, number, title=escape_mathtext(title))
            legends.append(draw_curves(thresholds, curves, xlabel, ax))
            legends[-1].set_in_layout(False)  # an oversized legend would shrink its axes
        figure.draw_without_rendering()
        for legend in legends:
            axes_width = legend.axes.get_window_extent().width
            text_width = max(text.get_window_extent().width for text in legend.get_texts())
            handle_width = legend.get_window_extent().width - text_width
            for text in legend.get_texts():
                _wrap_to_width(text, axes_width - handle_width)
            _wrap_to_width(legend.axes.title, axes_width)
        figure.draw_without_rendering()
        if any(map(_is_obstructing, legends)):
            for legend in legends:
                _move_below_axes(legend)
            legend_height = max(legend.get_window_extent().height for legend in legends) / figure.dpi
            figure.set_figheight(figure.get_figheight() + row_count * legend_height)
        figure.savefig(path, dpi=300)


def _wrap_to_width(text: Any, max_width: float) -> None:
    """Break a text into shorter lines, preferably after a separator, until it is at most `max_width` pixels wide."""
    label = text.get_text().replace(r"\$", "$")
    line_length = len(label)
    while text.get_window_extent().width > max_width and line_length > MIN_WRAP_CHARACTERS:
        line_length -= 1
        lines = re.findall(rf".{{1,{line_length}}}(?:$|(?<=[ _/-])(?<!AUC ))|.{{1,{line_length}}}", label)
        text.set_text("\n".join(escape_mathtext(line.rstrip()) for line in lines))


def _is_obstructing(legend: Any) -> bool:
    """Whether a legend covers a curve, or is taller than its axes."""
    box = legend.get_window_extent()
    ax = legend.axes
    curve_paths = [ax.transData.transform_path(line.get_path()) for line in ax.lines]
    return box.height > ax.get_window_extent().height or any(
        path.intersects_bbox(box, filled=False) for path in curve_paths
    )


def _move_below_axes(legend: Any) -> None:
    from matplotlib.transforms import ScaledTranslation

    offset = ScaledTranslation(0, -AXIS_LABEL_HEIGHT_INCHES, legend.axes.figure.dpi_scale_trans)
    legend.set_loc("upper center")
    legend.set_bbox_to_anchor((0.5, 0), legend.axes.transAxes + offset)
    legend.set_frame_on(False)
    legend.set_in_layout(True)
