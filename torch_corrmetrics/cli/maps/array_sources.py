"""Lookup of arrays by pattern, in a directory or in an archive."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch_corrmetrics.cli.maps.patterns import Pair, format_pattern, list_candidate_names, remove_array_suffix
from torch_corrmetrics.io.arrays import Archive, read_rows
from torch_corrmetrics.io.columns import ReadOptions
from torch_corrmetrics.io.indices import read_indices
from torch_corrmetrics.io.mesh_files import MESH_PARSERS
from torch_corrmetrics.io.paths import ARCHIVE_FORMATS

MESH_ONLY_SUFFIXES = tuple(MESH_PARSERS)  # unlike .mat, these never contain a map


@dataclass(frozen=True)
class ArraySource:
    """The location of one array."""

    name: str  # FILE or FILE:KEY
    archive: Archive | None = field(default=None, compare=False)  # if it is already open
    archive_key: str | None = field(default=None, compare=False)
    column: int | None = None  # of a file of landmarks

    def read_indices(self) -> Any:
        """Read the array, parsing text as an index file."""
        array = self.archive.read(self.archive_key) if self.archive else read_indices(self.name)
        return array if self.column is None else array[:, self.column]

    def read_values(self) -> Any:
        """Read the array, parsing text as a table."""
        if self.archive:
            return self.archive.read(self.archive_key)
        return read_rows(self.name, ReadOptions("values", with_row_names=False)).values


class ArrayStore:
    """A directory with one file per array, or one archive of arrays. In a directory, a pattern may end in `:KEY`.

    An entry is a file's path relative to the directory, or an array's name in the archive.

    Args:
        flag: the option that named the store, for error messages.
        path: the directory or the archive.
        mesh_paths: the dataset's shapes, which are not entries.
    """

    def __init__(self, flag: str, path: Path, mesh_paths: Collection[Path] = ()) -> None:
        self.flag = flag
        self.path = path
        self._archive = Archive(path) if path.suffix.lower() in ARCHIVE_FORMATS and not path.is_dir() else None
        self._mat_meshes = {mesh.resolve() for mesh in mesh_paths if mesh.suffix.lower() not in MESH_ONLY_SUFFIXES}
        self._entries_by_depth: dict[int, list[str]] = {}
        self._lookups_by_depth: dict[int, dict[str, list[str]]] = {}

    def get_entry_pattern(self, pattern: str) -> str:
        """Return the pattern without its `:KEY`."""
        return pattern if self._archive else pattern.partition(":")[0]

    def list_entries(self, depth: int) -> list[str]:
        """Return the files `depth` directories down, or all arrays of an archive."""
        if self._archive:
            return self._archive.names
        if depth not in self._entries_by_depth:
            files = [file for file in list_files(self.flag, self.path, depth) if not self._is_mesh(file)]
            self._entries_by_depth[depth] = [file.relative_to(self.path).as_posix() for file in files]
        return self._entries_by_depth[depth]

    def find_entries(self, name: str) -> list[str]:
        """Return the entries that are called `name`, with or without their extension."""
        depth = 0 if self._archive else name.count("/")
        if depth not in self._lookups_by_depth:
            lookup: dict[str, list[str]] = {}
            for entry in self.list_entries(depth):
                for alias in {entry, remove_array_suffix(entry)}:
                    lookup.setdefault(alias, []).append(entry)
            self._lookups_by_depth[depth] = lookup
        return self._lookups_by_depth[depth].get(name, [])

    def match_entries(self, pattern: str, pair: Pair) -> list[str]:
        """Return the entries that the pattern names for a pair."""
        for name in list_candidate_names(self.get_entry_pattern(pattern), pair):
            if entries := self.find_entries(name):
                return entries
        return []

    def get_source(self, entry: str, key_suffix: str = "") -> ArraySource:
        """Return an entry's array. `key_suffix` is `:KEY` for a file that contains several."""
        if self._archive:
            return ArraySource(f"{self.path}:{entry}", self._archive, entry)
        return ArraySource(f"{self.path / entry}{key_suffix}")

    def require_source(self, pattern: str, pair: Pair, reason: str) -> ArraySource:
        """Return the array that the pattern names for a pair. `reason` tells the user why a missing one is needed."""
        entry_pattern = self.get_entry_pattern(pattern)
        entries = self.match_entries(pattern, pair)
        if not entries:
            raise ValueError(f"{self.flag} {self.path} has no {list_candidate_names(entry_pattern, pair)[0]}. {reason}")
        check_unique([self.get_source(entry).name for entry in entries])
        key_suffix = format_pattern(pattern.removeprefix(entry_pattern), pair.a.name, pair.b.name, pair.directory)
        return self.get_source(entries[0], key_suffix)

    def _is_mesh(self, file: Path) -> bool:
        if file.suffix.lower() in MESH_ONLY_SUFFIXES:
            return True
        return bool(self._mat_meshes) and file.resolve() in self._mat_meshes


def list_files(flag: str, directory: Path, depth: int = 0) -> list[Path]:
    """Return the files `depth` directories down, except for hidden ones."""
    if not directory.is_dir():
        raise ValueError(f"{flag} {directory} {'is not a directory' if directory.exists() else 'does not exist'}.")
    paths = directory.glob("/".join(["[!.]*"] * (depth + 1)))
    return sorted(path for path in paths if not path.is_dir())


def check_unique(files: Sequence[str | Path]) -> None:
    """Raise if several files match one name."""
    if len(files) > 1:
        raise ValueError(f"{files[0]} and {files[1]} have the same name, so either could be meant. Keep one.")
