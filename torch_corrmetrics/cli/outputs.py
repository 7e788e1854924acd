"""The output files of a command: validation before the computation, and atomic writing after it."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

from torch_corrmetrics._extras import import_optional
from torch_corrmetrics._metric.plotting import create_offscreen_figure
from torch_corrmetrics.io.paths import split_file_key
from torch_corrmetrics.io.writing import replace_atomically

FIGURE_SUFFIXES = (".png", ".pdf", ".svg", ".jpg", ".jpeg", ".eps", ".tif", ".tiff", ".webp")
TABLE_SUFFIXES = (".tex", ".md", ".csv")
SUFFIXES_BY_FLAG = {"--plot": FIGURE_SUFFIXES, "--table": TABLE_SUFFIXES, "--output": TABLE_SUFFIXES}
MAX_PANELS_PER_ROW = 4
PANEL_WIDTH_INCHES = 4.6
PANEL_HEIGHT_INCHES = 4.2


class OutputFiles:
    """The requested output files.

    Attributes:
        paths: the path of each flag that the user gave.
    """

    def __init__(self, paths: Mapping[str, Path | None]) -> None:
        self.paths = {flag: path for flag, path in paths.items() if path is not None}

    def __contains__(self, flag: str) -> bool:
        return flag in self.paths

    def check_writable(self) -> None:
        """Raise for anything that would prevent writing an output."""
        for flag, path in self.paths.items():
            if path.is_dir():
                raise ValueError(f"{flag} takes a file name, but {path} is a directory.")
            if not path.parent.is_dir():
                raise ValueError(f"{flag} {path} cannot be written: there is no directory {path.parent}.")
            is_device = path.exists() and not path.is_file()
            if path.exists() and not os.access(path, os.W_OK):
                raise ValueError(f"{flag} {path} cannot be written: permission denied.")
            if not is_device and not os.access(path.resolve().parent, os.W_OK):
                raise ValueError(f"{flag} {path} cannot be written: permission denied for its directory.")
        for (flag, path), (other_flag, other_path) in combinations(self.paths.items(), 2):
            if path.resolve() == other_path.resolve():
                raise ValueError(f"{flag} and {other_flag} both name {path}. Give each its own file.")
        for flag, path in self.paths.items():
            if flag in SUFFIXES_BY_FLAG and path.suffix.lower() not in SUFFIXES_BY_FLAG[flag]:
                raise ValueError(f"{flag} must end in one of {', '.join(SUFFIXES_BY_FLAG[flag])}, but is {path}.")
        if "--plot" in self.paths:
            import_optional("matplotlib", "plot")

    def check_not_inputs(self, inputs: Iterable[str | Path]) -> None:
        """Raise if an output is the same file as one of `inputs`, each of which is `FILE` or `FILE:KEY`."""
        existing_paths = {flag: path for flag, path in self.paths.items() if path.exists()}
        input_files = {split_file_key(name)[0] for name in inputs} if existing_paths else set()
        for flag, path in existing_paths.items():
            for file in input_files:
                if path.samefile(file):
                    raise ValueError(f"{flag} {path} would overwrite the input {file}. Choose another name.")

    def write(self, writers: Mapping[str, Callable[[Path], Any]]) -> None:
        """Call the writer of each requested flag. A failed write leaves the previous file unchanged."""
        for flag, path in self.paths.items():
            with replace_atomically(path) as temporary_path:
                writers[flag](temporary_path)


def get_grid_shape(panel_count: int, max_column_count: int) -> tuple[int, int]:
    """Return the row and column counts of the most evenly filled grid with the fewest rows."""
    row_count = math.ceil(panel_count / max_column_count)
    return row_count, math.ceil(panel_count / row_count)


def save_panels(panels: Sequence[Callable[..., Any]], path: Path) -> None:
    """Save a figure with one subplot per panel."""
    row_count, column_count = get_grid_shape(len(panels), MAX_PANELS_PER_ROW)
    figure = create_offscreen_figure(PANEL_WIDTH_INCHES * column_count, PANEL_HEIGHT_INCHES * row_count)
    for number, draw_panel in enumerate(panels, 1):
        draw_panel(ax=figure.add_subplot(row_count, column_count, number))
    figure.savefig(path, dpi=150)
