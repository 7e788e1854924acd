"""The methods of a comparison, from options of the form `[NAME=]VALUE`."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, get_args

from torch_corrmetrics.cli.maps.array_sources import ArrayStore
from torch_corrmetrics.cli.maps.options import DatasetPaths, IndexBase, MapForm, MethodFormat
from torch_corrmetrics.cli.report import UNNAMED
from torch_corrmetrics.io.paths import split_file_key

SHAPE_PLACEHOLDER = "{shape}"
INPUT_PREFIXES = {"features": "feat", "evecs": "evecs", "evals": "evals"}  # by option, as in `feat_a` and `feat_b`


class ShapeArrays(NamedTuple):
    """One array per shape."""

    store: ArrayStore
    pattern: str  # with {shape}


class Method(NamedTuple):
    """The locations of one method's predictions."""

    maps: ArrayStore | None  # None if it has only features
    map_pattern: str
    shape_arrays: Mapping[str, ShapeArrays]  # by the prefix of their input names

    def get_default_name(self) -> str:
        """Return the name for tables and legends, if the user gave none."""
        return get_path_name((self.maps or self.shape_arrays["feat"].store).path)


def find_methods(paths: DatasetPaths, mesh_paths: Collection[Path], default_pattern: str) -> dict[str, Method]:
    """Return the methods of `--maps` and `--features` by name. A single method may be `UNNAMED`."""
    feature_values = paths.shape_arrays["features"]
    if not paths.maps and not feature_values:
        raise ValueError("Pass the predictions as --maps or --features.")
    # Unnamed maps and unnamed features belong to the same method only if there is no other.
    named_values = [split_named_path("--maps", value) for value in paths.maps]
    named_values += [split_named_path("--features", value) for value in feature_values]
    needs_names = max(len(paths.maps), len(feature_values)) > 1 or any(name for name, _ in named_values)
    map_paths = parse_named_paths("--maps", paths.maps, needs_names)
    array_paths = {"features": parse_named_paths("--features", feature_values, needs_names)}
    names = list(map_paths | array_paths["features"])
    for option in ("evecs", "evals"):
        array_paths[option] = parse_named_paths(f"--{option}", paths.shape_arrays[option], needs_names=False)
        if unknown_names := array_paths[option].keys() - {UNNAMED, *map_paths}:
            raise ValueError(f"--{option} names the method {min(unknown_names)!r}, but --maps does not.")

    patterns = parse_method_values("--pattern", paths.map_patterns, names)
    methods = {}
    for name in names:
        shape_arrays = {}
        for option, paths_by_method in array_paths.items():
            path = paths_by_method.get(name, paths_by_method.get(UNNAMED) if name in map_paths else None)
            if path is not None:
                shape_arrays[INPUT_PREFIXES[option]] = _open_shape_arrays(f"--{option}", path, mesh_paths)
        maps = ArrayStore("--maps", Path(map_paths[name]), mesh_paths) if name in map_paths else None
        methods[name] = Method(maps, patterns.get(name, patterns.get(UNNAMED, default_pattern)), shape_arrays)
    return methods


def parse_method_formats(
    form_values: Sequence[str], base_values: Sequence[str], methods: Collection[str]
) -> dict[str, MethodFormat]:
    """Parse `--form` and `--base`. The result also has the entry `UNNAMED`, with the values for all methods."""
    forms = _parse_method_choices("--form", form_values, methods, get_args(MapForm))
    bases = _parse_method_choices("--base", base_values, methods, get_args(IndexBase))
    return {name: MethodFormat(forms[name], bases[name]) for name in (UNNAMED, *methods)}


def parse_method_values(flag: str, values: Sequence[str], methods: Collection[str]) -> dict[str, str]:
    """Return an option's `[NAME=]VALUE` arguments by method. A value without a name is under `UNNAMED`."""
    values_by_method: dict[str, str] = {}
    for value in values:
        matching_names = [name for name in methods if name and value.startswith(f"{name}=")]
        name = max(matching_names, key=len, default=UNNAMED)
        if name in values_by_method:
            scope = f"for {name}" if name else "without the name of a method, as in NAME=VALUE"
            raise ValueError(f"{flag} is given twice {scope}.")
        values_by_method[name] = value.removeprefix(f"{name}=") if name else value
    return values_by_method


def parse_named_paths(flag: str, values: Sequence[str], needs_names: bool) -> dict[str, str]:
    """Return `[NAME=]PATH` arguments by name. With `needs_names`, a missing name is derived from the path."""
    paths: dict[str, str] = {}
    for value in values:
        name, path = split_named_path(flag, value)
        if not name and needs_names:
            name = get_path_name(_get_existing_part(path))
        if name in paths:
            raise ValueError(f"{flag} has two methods named {name!r}. Give each its own name, as NAME=PATH.")
        paths[name] = path
    return paths


def split_named_path(flag: str, value: str) -> tuple[str, str]:
    """Split `[NAME=]PATH`. Both parts may contain "=", so the path is the longest suffix that exists."""
    candidates = [(UNNAMED, value)]
    candidates += [(value[:offset], value[offset + 1 :]) for offset, character in enumerate(value) if character == "="]
    for name, raw_path in candidates:
        path = os.path.expanduser(raw_path)  # a shell may not expand ~ after NAME=
        has_name_prefix = "=" in path.partition(SHAPE_PLACEHOLDER)[0].rpartition("/")[2] and SHAPE_PLACEHOLDER in path
        if path and not has_name_prefix and _get_existing_part(path).exists():
            return name, path
    raise ValueError(f"{flag} {candidates[-1][1] or value} does not exist.")


def get_path_name(path: Path) -> str:
    """Return the name of a directory, or of a file without its extension."""
    return path.resolve().name if path.is_dir() else path.stem


def _parse_method_choices(
    flag: str, values: Sequence[str], methods: Collection[str], choices: Sequence[str]
) -> dict[str, str]:
    values_by_method = parse_method_values(flag, values, methods)
    for value in values_by_method.values():
        if value not in choices:
            raise ValueError(f"{flag} takes {', '.join(choices)}, after NAME= for one method, but got {value!r}.")
    default = values_by_method.get(UNNAMED, "auto")
    return {name: values_by_method.get(name, default) for name in (UNNAMED, *methods)}


def _get_existing_part(path: str) -> Path:
    """Return the directory above the first component with {shape}, or else the path without its `:KEY`."""
    file, _ = split_file_key(path)
    if SHAPE_PLACEHOLDER in str(file):
        return Path(os.path.dirname(path.partition(SHAPE_PLACEHOLDER)[0]))
    return file


def _open_shape_arrays(flag: str, path: str, mesh_paths: Collection[Path]) -> ShapeArrays:
    """Open `DIRECTORY`, `ARCHIVE`, `DIRECTORY/PATTERN` or `ARCHIVE:PATTERN`."""
    store_path = _get_existing_part(path)
    if SHAPE_PLACEHOLDER not in path:
        if store_path != Path(path):
            raise ValueError(f"{flag} {path} selects one array. Put {SHAPE_PLACEHOLDER} where the shape's name is.")
        pattern = SHAPE_PLACEHOLDER
    elif store_path.is_dir():
        pattern = path.removeprefix(os.path.dirname(path.partition(SHAPE_PLACEHOLDER)[0])).lstrip("/")
    else:
        pattern = split_file_key(path)[1] or SHAPE_PLACEHOLDER
    return ShapeArrays(ArrayStore(flag, store_path, mesh_paths), pattern)
