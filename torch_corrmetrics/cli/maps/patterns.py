"""File name patterns such as `{b}_to_{a}`, and the shapes and pairs whose names fill them."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from torch_corrmetrics.io.paths import ARCHIVE_FORMATS

PLACEHOLDER = re.compile(r"\{(?:a|b|pair)\}")
BARYCENTRIC_SUFFIX = ".baryc_gt"  # SHREC'16, whose mirrored ground truth is .baryc_gt_sym
# The extensions that a pattern may omit.
ARRAY_SUFFIXES = (".vts", ".map", ".txt", ".csv", ".tsv", ".dat", ".xyz", BARYCENTRIC_SUFFIX, ".npy", *ARCHIVE_FORMATS)


class ShapeFile(NamedTuple):
    """A shape of a dataset."""

    name: str  # the value of {a} or {b}
    path: Path
    directory: str = ""  # its subdirectory, which is a category or a pair


class Pair(NamedTuple):
    """Two shapes. Maps go from `b` to `a`."""

    a: ShapeFile
    b: ShapeFile
    directory: str = ""  # the value of {pair}, if the dataset has a directory per pair

    def reverse(self) -> "Pair":
        """Return the pair with A and B exchanged."""
        return Pair(self.b, self.a, self.directory)

    def get_labels(self) -> tuple[str, str]:
        """Return names of A and B that are unique within the dataset."""
        if self.directory:
            return f"{self.directory}/{self.a.path.stem}", f"{self.directory}/{self.b.path.stem}"
        return self.a.name, self.b.name


def format_pattern(pattern: str, name_a: str, name_b: str, directory: str = "") -> str:
    """Fill the placeholders. The names may contain braces themselves."""
    values = {"{a}": name_a, "{b}": name_b, "{pair}": directory}
    return PLACEHOLDER.sub(lambda match: values[match[0]], pattern)


def list_candidate_names(pattern: str, pair: Pair) -> list[str]:
    """Return the entries that a pattern may mean for a pair, in order of precedence.

    With a directory per pair, a pattern without {pair} refers to that directory. With a directory per category, a
    pattern with only one shape refers to that shape's directory, to its `corres` subdirectory, or to the top level.
    """
    name = format_pattern(pattern, pair.a.name, pair.b.name, pair.directory)
    name_by_stems = format_pattern(pattern, pair.a.path.stem, pair.b.path.stem, pair.directory)
    if pair.directory:
        prefix = "" if "{pair}" in pattern else f"{pair.directory}/"
        return [prefix + name, prefix + name_by_stems]
    shape = pair.a if "{a}" in pattern else pair.b
    if shape.directory and not has_both_shapes(pattern):
        return [f"{shape.directory}/{name_by_stems}", f"{shape.directory}/corres/{name_by_stems}", name]
    return [name]


def has_both_shapes(pattern: str) -> bool:
    """Whether a pattern contains {a} and {b}."""
    return "{a}" in pattern and "{b}" in pattern


def is_a_first(pattern: str) -> bool:
    """Whether {a} precedes {b}."""
    return 0 <= pattern.find("{a}") < pattern.find("{b}")


def matches_pattern(pattern: str, entry: str) -> bool:
    """Whether the pattern gives this entry for some names."""
    allowed_suffixes = (*ARRAY_SUFFIXES, "", os.path.splitext(pattern)[1].lower())
    if os.path.splitext(entry)[1].lower() not in allowed_suffixes:
        return False
    regex = ".+".join(map(re.escape, PLACEHOLDER.split(pattern)))
    return any(re.fullmatch(regex, name) for name in (entry, remove_array_suffix(entry)))


def remove_array_suffix(name: str) -> str:
    """Remove the extension, if it is one of `ARRAY_SUFFIXES`."""
    stem, suffix = os.path.splitext(name)
    return stem if suffix.lower() in ARRAY_SUFFIXES else name


def get_mirrored_name(name: str) -> str:
    """Return the name of the mirrored ground truth: `cat.sym.vts` for `cat.vts`."""
    if name.endswith(BARYCENTRIC_SUFFIX):
        return f"{name}_sym"
    stem = remove_array_suffix(name)
    return f"{stem}.sym{name.removeprefix(stem)}"
