"""Writers of score tables in CSV, LaTeX and Markdown. User-supplied names are escaped for each format."""

import csv
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from torch_corrmetrics.cli.report import Direction

OVERALL = ""  # the category of all pairs
ALL_KEYS = ""  # in `NumberFormats`, the entry of the scores that have none of their own
MAX_DIGITS = 17
ABBREVIATIONS = {"pck": "PCK", "auc": "AUC", "iou": "IoU", "a": "A", "b": "B"}
LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    # Without braces, a bracket or a star at the start of a row would be an argument of the preceding line break.
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
}


class NumberFormats(NamedTuple):
    """The values of `--scale` and `--digits`, by score key."""

    scales: Mapping[str, float]
    digits: Mapping[str, int]

    def get_scale(self, key: str) -> float:
        """Return the factor of a score."""
        return self.scales.get(key, self.scales.get(ALL_KEYS, 1.0))

    def get_digits(self, key: str) -> int | None:
        """Return the decimal places of a score, or None to choose them from its values."""
        return self.digits.get(key, self.digits.get(ALL_KEYS))

    def check_keys(self, keys: Collection[str]) -> None:
        """Raise if an option names a score that is not among `keys`."""
        for flag, values in (("--scale", self.scales), ("--digits", self.digits)):
            if unknown_keys := values.keys() - {ALL_KEYS, *keys}:
                raise ValueError(f"{flag} names {min(unknown_keys)!r}, but the table has only {', '.join(keys)}.")


@dataclass
class Column:
    """One score of every method, for one category or dataset."""

    group: str
    key: str
    direction: Direction
    values: Sequence[float]  # already multiplied by `scale`; NaN if absent
    scale: float = 1.0
    digits: int | None = None

    def format_heading(self, escape: Callable[[str], str], symbols: Mapping[str, str]) -> str:
        """Return the heading, given a format's escape function and its "up", "down", "to" and "times" symbols."""
        name, colon, options = self.key.partition(":")
        title = " ".join(ABBREVIATIONS.get(word, word) for word in name.split("_"))
        parts = [escape(title[:1].upper() + title[1:] + (f" ({options})" if colon else ""))]
        if self.scale != 1:
            parts.append(f"({symbols['times']}{self.scale:g})")
        if isinstance(self.direction, bool):
            parts.append(symbols["up" if self.direction else "down"])
        elif self.direction is not None:
            parts.append(f"{symbols['to']}{self.direction * self.scale:g}")
        return " ".join(parts)

    def format_cells(self, bold_template: str) -> list[str]:
        """Return the values with equal decimal places. The best of several is put into `bold_template`."""
        finite_values = [value for value in self.values if math.isfinite(value)]
        format_spec = _choose_format_spec(finite_values) if self.digits is None else f".{self.digits}f"
        best_text = None
        if len(finite_values) > 1 and self.direction is not None:
            best_text = format(min(finite_values, key=self._compute_loss), format_spec)
        texts = [format(value, format_spec) if math.isfinite(value) else "n/a" for value in self.values]
        return [bold_template % text if text == best_text else text for text in texts]

    def _compute_loss(self, value: float) -> float:
        if self.direction is None or isinstance(self.direction, bool):
            return -value if self.direction else value
        # Half and double the optimal ratio are equally bad, and a collapse to 0 is the worst.
        return abs(math.log(value / (self.direction * self.scale))) if value > 0 else math.inf


def parse_number_formats(scale_values: Iterable[str], digit_values: Iterable[str]) -> NumberFormats:
    """Parse the `[KEY=]VALUE` arguments of `--scale` and `--digits`."""
    scales = _parse_keyed_numbers(
        "--scale", scale_values, float, "a positive number", lambda value: 0 < value < math.inf
    )
    digits = _parse_keyed_numbers(
        "--digits", digit_values, int, f"an integer from 0 to {MAX_DIGITS}", lambda value: 0 <= value <= MAX_DIGITS
    )
    return NumberFormats(scales, digits)


def prefix_category(name: str, category: str) -> str:
    """Return the name of a score or a curve over one category."""
    return name if category == OVERALL else f"{category}/{name}"


def write_table(methods: Sequence[str], columns: Sequence[Column], notes: Mapping[str, str], path: Path) -> None:
    """Write one row per method, in the format of the file's extension. LaTeX gets the notes as comments."""
    if path.suffix.lower() == ".csv":
        header = ["method", *(prefix_category(column.key, column.group) for column in columns)]
        column_values = [
            [value if column.digits is None else round(value, column.digits) for value in column.values]
            for column in columns
        ]
        write_csv(header, zip(methods, *column_values, strict=True), path)
        return
    text = format_latex(methods, columns, notes) if path.suffix.lower() == ".tex" else format_markdown(methods, columns)
    path.write_text(text + "\n", encoding="utf-8", errors="backslashreplace")


def write_csv(header: Sequence[str], rows: Iterable[Sequence[Any]], path: Path) -> None:
    """Write the rows in full precision. NaN becomes an empty cell."""
    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows(map(_format_csv_cell, row) for row in (header, *rows))


def format_latex(methods: Sequence[str], columns: Sequence[Column], notes: Mapping[str, str]) -> str:
    """Return a `booktabs` tabular, with a spanning heading for each column group."""
    lines = [r"% Needs \usepackage{booktabs}."]
    lines += [_collapse_whitespace(f"% {topic}: {text}") for topic, text in notes.items()]
    lines += [rf"\begin{{tabular}}{{l{'r' * len(columns)}}}", r"\toprule"]
    if any(column.group != OVERALL for column in columns):
        group_cells = [""]
        rules = ""
        first_column = 2
        for group, group_columns in groupby(columns, lambda column: column.group):
            width = len(list(group_columns))
            group_cells.append(rf"\multicolumn{{{width}}}{{c}}{{{_escape_latex(group or 'All')}}}")
            rules += rf"\cmidrule(lr){{{first_column}-{first_column + width - 1}}}"
            first_column += width
        lines += [_format_latex_row(group_cells), rules]
    symbols = {"up": r"$\uparrow$", "down": r"$\downarrow$", "to": r"$\rightarrow$", "times": r"$\times$"}
    lines.append(_format_latex_row(["Method", *(column.format_heading(_escape_latex, symbols) for column in columns)]))
    lines.append(r"\midrule")
    column_cells = [column.format_cells(r"\textbf{%s}") for column in columns]
    lines += map(_format_latex_row, zip(map(_escape_latex, methods), *column_cells, strict=True))
    lines += [r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines)


def format_markdown(methods: Sequence[str], columns: Sequence[Column]) -> str:
    """Return a pipe table, in which each heading starts with its column group."""
    symbols = {"up": "↑", "down": "↓", "to": "→", "times": "×"}
    header = ["Method"]
    for column in columns:
        heading = column.format_heading(_escape_markdown, symbols)
        header.append(heading if column.group == OVERALL else f"{_escape_markdown(column.group)}: {heading}")
    alignments = ["---", *["---:"] * len(columns)]
    column_cells = [column.format_cells("**%s**") for column in columns]
    body = zip(map(_escape_markdown, methods), *column_cells, strict=True)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, alignments, *body))


def _parse_keyed_numbers(
    flag: str, values: Iterable[str], number_type: type, expected: str, is_valid: Callable[[Any], bool]
) -> dict[str, Any]:
    numbers = {}
    for value in values:
        key, _, text = value.rpartition("=")
        try:
            number = number_type(text)
        except ValueError:
            number = math.nan
        if not is_valid(number):
            raise ValueError(f"{flag} takes {expected}, optionally after KEY=, but got {value!r}.")
        if key in numbers:
            raise ValueError(f"{flag} is given twice for {key or 'all scores'}.")
        numbers[key] = number
    return numbers


def _format_csv_cell(value: str | float) -> str | float:
    if isinstance(value, str):  # a spreadsheet would evaluate a name that begins like a formula
        return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
    return "" if math.isnan(value) else value


def _choose_format_spec(values: Sequence[float]) -> str:
    """Return a format with three significant digits for the smallest value, but at most five for the largest."""
    exponents = [math.floor(math.log10(abs(value))) for value in values if value] or [-1]
    if not -5 < max(exponents) < 6:
        return ".2e"
    decimal_places = min(2 - min(exponents), 4 - max(exponents))
    return f".{max(decimal_places, 0)}f"


def _format_latex_row(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.split())


def _escape_latex(text: str) -> str:
    escaped = _collapse_whitespace(text).translate(str.maketrans(LATEX_ESCAPES))
    return re.sub("-(?=-)", "-{}", escaped)  # prevents dash ligatures


def _escape_markdown(text: str) -> str:
    # These become entities, because not every Markdown dialect lets a backslash escape them.
    text = re.sub(r"[&<>~$:@]", lambda match: f"&#{ord(match[0])};", _collapse_whitespace(text))
    return re.sub(r"[\\`*_\[\]|]", r"\\\g<0>", text)
