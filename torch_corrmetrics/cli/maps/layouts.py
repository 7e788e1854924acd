"""The directory layouts of datasets: how their shapes are named, and which pairs they form."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import permutations
from pathlib import Path

from torch_corrmetrics.cli.maps.array_sources import MESH_ONLY_SUFFIXES, ArrayStore, check_unique, list_files
from torch_corrmetrics.cli.maps.options import DatasetPaths
from torch_corrmetrics.cli.maps.pair_list import read_pair_directories, read_shape_pairs
from torch_corrmetrics.cli.maps.patterns import Pair, ShapeFile, format_pattern, has_both_shapes, remove_array_suffix
from torch_corrmetrics.io.errors import format_names

type Layout = NamedShapes | PairDirectories


class NamedShapes:
    """Shapes that are named by their files: in one directory, in a directory per category, or A and B in two.

    A file name that occurs in several categories is prefixed with the category, as in `crypto_Running000`.

    Attributes:
        mesh_paths: all shape files.
    """

    default_pattern = "{b}_to_{a}"

    def __init__(self, shapes_a: Sequence[ShapeFile], shapes_b: Sequence[ShapeFile] | None) -> None:
        self.mesh_paths = [shape.path for shape in (*shapes_a, *(shapes_b or ()))]
        self._has_two_directories = shapes_b is not None
        self._shapes_a = _group_by_name(shapes_a)
        self._shapes_b = self._shapes_a if shapes_b is None else _group_by_name(shapes_b)

    def is_shape_name(self, name: str) -> bool:
        """Whether a shape has this name."""
        return name in self._shapes_a or name in self._shapes_b

    def describe_names(self) -> str:
        """Return the end of the error message for a map that names no pair."""
        description = f"a shape that is not among {format_names(list(self._shapes_a | self._shapes_b), 4)}"
        prefixed_names = [name for name, shapes in self._shapes_a.items() if name != shapes[0].path.stem]
        if prefixed_names:
            description += f". A file name in several categories needs its category, as in {prefixed_names[0]}"
        return description

    def infer_categories(self, corr: ArrayStore) -> None:
        """Give each top-level shape the category of its ground truth, if that is only in one subdirectory of `corr`."""
        shapes_by_name = self._shapes_a | self._shapes_b
        names = {
            name for name, shapes in shapes_by_name.items() if not (shapes[0].directory or corr.find_entries(name))
        }
        directories: dict[str, set[str]] = {}
        for entry in (*corr.list_entries(1), *corr.list_entries(2)) if names else ():
            match = re.fullmatch(r"([^/]+)/(?:corres/)?([^/]+)", remove_array_suffix(entry))
            if match and match[2] in names and not self.is_shape_name(match[1]):  # {b}/{a} is a per-pair file
                directories.setdefault(match[2], set()).add(match[1])
        for shapes in (self._shapes_a, self._shapes_b):
            for name in shapes.keys() & directories.keys():
                if len(directories[name]) == 1:
                    shapes[name] = [shape._replace(directory=min(directories[name])) for shape in shapes[name]]

    def list_default_pairs(self) -> list[Pair]:
        """Return all ordered pairs of different shapes.

        With two directories, each B is instead paired with the A whose name is part of its own, as in SHREC'16, where
        `cuts_cat_shape_1` is a part of `cat`.
        """
        if not self._has_two_directories:
            return [self._create_pair(name_a, name_b) for name_a, name_b in permutations(self._shapes_a, 2)]
        pairs = []
        for name_b in self._shapes_b:
            names_a = [name for name in self._shapes_a if re.search(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", name_b)]
            if len(names_a) != 1:
                raise ValueError(
                    f"The name of the shape B {name_b!r} contains the names of {len(names_a)} shapes A, "
                    "so its pair is unknown. List the pairs with --pairs."
                )
            pairs.append(self._create_pair(names_a[0], name_b))
        return pairs

    def find_mapped_pairs(self, store: ArrayStore, pattern: str) -> list[Pair]:
        """Return the pairs that have an entry in the store."""
        entry_pattern = store.get_entry_pattern(pattern)
        if has_both_shapes(entry_pattern):
            pairs = [self._parse_entry(entry, entry_pattern) for entry in store.list_entries(entry_pattern.count("/"))]
            return [pair for pair in pairs if pair is not None]
        if not self._has_two_directories:
            raise ValueError(f"--pattern {pattern!r} does not name the shape A, so it needs --pairs or --shapes-b.")
        return [pair for pair in self.list_default_pairs() if store.match_entries(pattern, pair)]

    def get_example_pair(self) -> Pair:
        """Return a pair for error messages."""
        return Pair(self._shapes_a[min(self._shapes_a)][0], self._shapes_b[max(self._shapes_b)][0])

    def read_pair_list(self, path: Path, is_a_first: bool) -> dict[Pair, str]:
        """Return the category of each pair in the file of `--pairs`."""
        categories = read_shape_pairs(path, _get_aliases(self._shapes_a), _get_aliases(self._shapes_b), is_a_first)
        return {self._create_pair(name_a, name_b): category for (name_a, name_b), category in categories.items()}

    def _create_pair(self, name_a: str, name_b: str) -> Pair:
        for shapes in (self._shapes_a[name_a], self._shapes_b[name_b]):
            check_unique([shape.path for shape in shapes])
        return Pair(self._shapes_a[name_a][0], self._shapes_b[name_b][0])

    def _parse_entry(self, entry: str, pattern: str) -> Pair | None:
        """Names may contain the pattern's own characters, so they are looked up instead of parsed."""
        names_a = [name for name in self._shapes_a if name in entry]
        names_b = [name for name in self._shapes_b if name in entry]
        aliases = (entry, remove_array_suffix(entry))
        matches = [(a, b) for a in names_a for b in names_b if format_pattern(pattern, a, b) in aliases]
        if len(matches) > 1:
            readings = " or ".join(f"from {name_b} to {name_a}" for name_a, name_b in matches)
            raise ValueError(f"Under --pattern {pattern!r} the map {entry} may go {readings}. Rename the files.")
        return self._create_pair(*matches[0]) if matches else None


class PairDirectories:
    """A directory per pair, as in BeCoS. In the order of their file names, its two shapes are named 0 and 1.

    Attributes:
        mesh_paths: all shape files.
    """

    default_pattern = "{pair}"

    def __init__(self, shapes: Sequence[ShapeFile]) -> None:
        self.mesh_paths = [shape.path for shape in shapes]
        self._pairs: dict[str, Pair] = {}
        for directory, paths in _group_by_directory(shapes).items():
            if not directory or len(paths) != 2:
                raise ValueError(
                    f"With {{pair}} in --pattern, --shapes needs a subdirectory with two shapes per pair, but "
                    f"{paths[0].parent} contains {len(paths)} shapes."
                )
            shape_a = ShapeFile("0", paths[0], directory)
            shape_b = ShapeFile("1", paths[1], directory)
            self._pairs[directory] = Pair(shape_a, shape_b, directory)

    def is_shape_name(self, name: str) -> bool:
        """The shapes have no dataset-wide names."""
        return False

    def describe_names(self) -> str:
        """Return the end of the error message for a map that names no pair."""
        return f"a pair that is not among {format_names(list(self._pairs), 4)}"

    def list_default_pairs(self) -> list[Pair]:
        """Return each directory's pair, with 0 as A and 1 as B."""
        return list(self._pairs.values())

    def find_mapped_pairs(self, store: ArrayStore, pattern: str) -> list[Pair]:
        """Return the pairs that have an entry in the store. A pattern with {a} and {b} can name both directions."""
        pairs = self.list_default_pairs()
        if has_both_shapes(store.get_entry_pattern(pattern)):
            pairs += [pair.reverse() for pair in self._pairs.values()]
        return [pair for pair in pairs if store.match_entries(pattern, pair)]

    def get_example_pair(self) -> Pair:
        """Return a pair for error messages."""
        return next(iter(self._pairs.values()))

    def read_pair_list(self, path: Path, is_a_first: bool) -> dict[Pair, str]:
        """Return the category of each pair in the file of `--pairs`, which lists directories."""
        return {self._pairs[name]: category for name, category in read_pair_directories(path, self._pairs).items()}


def detect_layout(paths: DatasetPaths) -> Layout:
    """Choose `PairDirectories` if a pattern has {pair}, or if every subdirectory has the shapes `0_*` and `1_*`."""
    shapes = _find_shapes("--shapes", paths.shapes)
    has_pair_placeholder = any("{pair}" in pattern for pattern in (*paths.map_patterns, *paths.input_patterns.values()))
    if paths.shapes_b is not None:
        if has_pair_placeholder:
            raise ValueError("A pattern with {pair} needs a directory per pair, so it excludes --shapes-b.")
        return NamedShapes(shapes, _find_shapes("--shapes-b", paths.shapes_b))
    is_becos = all(
        directory and [path.name[:2] for path in mesh_paths] == ["0_", "1_"]
        for directory, mesh_paths in _group_by_directory(shapes).items()
    )
    return PairDirectories(shapes) if has_pair_placeholder or is_becos else NamedShapes(shapes, None)


def _find_shapes(flag: str, directory: Path) -> list[ShapeFile]:
    """Return the meshes in the directory, or else in its subdirectories."""
    for depth in (0, 1):
        files = list_files(flag, directory, depth)
        # Beside other meshes, a .mat file far more likely contains maps or distances.
        for suffixes in (MESH_ONLY_SUFFIXES, (".mat",)):
            if paths := [path for path in files if path.suffix.lower() in suffixes]:
                return [ShapeFile(path.stem, path, path.parent.name if depth else "") for path in paths]
    raise ValueError(f"{flag} {directory} contains no {', '.join(MESH_ONLY_SUFFIXES)} or .mat file.")


def _group_by_directory(shapes: Collection[ShapeFile]) -> dict[str, list[Path]]:
    groups: dict[str, list[Path]] = {}
    for shape in shapes:
        groups.setdefault(shape.directory, []).append(shape.path)
    return groups


def _group_by_name(shapes: Collection[ShapeFile]) -> dict[str, list[ShapeFile]]:
    """Return the files of each name. Several are an error only if a pair uses that name."""
    directory_counts = Counter(name for name, _ in {(shape.name, shape.directory) for shape in shapes})
    groups: dict[str, list[ShapeFile]] = {}
    for shape in shapes:
        name = f"{shape.directory}_{shape.name}" if directory_counts[shape.name] > 1 else shape.name
        groups.setdefault(name, []).append(shape._replace(name=name))
    return groups


def _get_aliases(shapes: Mapping[str, list[ShapeFile]]) -> dict[str, str]:
    """Return the name of each shape, by that name and by `category/file name`."""
    aliases = {name: name for name in shapes}
    for name, (shape, *_) in shapes.items():
        if shape.directory:
            aliases[f"{shape.directory}/{shape.path.stem}"] = name
    return aliases
