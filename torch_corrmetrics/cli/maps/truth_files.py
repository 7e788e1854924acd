"""Locating the ground truth of a pair."""

from collections.abc import Collection, Mapping
from pathlib import Path

from torch_corrmetrics.cli import format_flag
from torch_corrmetrics.cli.maps.array_sources import ArraySource, ArrayStore, check_unique
from torch_corrmetrics.cli.maps.options import DatasetPaths
from torch_corrmetrics.cli.maps.pair_files import IDENTITY, OVERLAP_INPUTS
from torch_corrmetrics.cli.maps.patterns import (
    BARYCENTRIC_SUFFIX,
    PLACEHOLDER,
    Pair,
    get_mirrored_name,
    has_both_shapes,
    list_candidate_names,
    remove_array_suffix,
)
from torch_corrmetrics.io.indices import has_two_columns
from torch_corrmetrics.io.paths import split_file_key

CROSS_CATEGORY_DIRECTORY = "cross_category_corres"  # DT4D
PAIR_DIRECTORY_TRUTH = "corres_{b}{a}"  # BeCoS


class TruthLocator:
    """Finds the ground truth of each pair of a dataset.

    Args:
        paths: the dataset's locations.
        store: the content of `--corr`, if it is given.
        map_pattern: the pattern of the maps, after which a true map may be named.
        map_directories: the locations of the methods' maps.
        needs_mirror: whether `--symmetry` is set.
    """

    def __init__(
        self,
        paths: DatasetPaths,
        store: ArrayStore | None,
        map_pattern: str,
        map_directories: Collection[Path],
        needs_mirror: bool,
    ) -> None:
        self._patterns = {name: pattern for name, pattern in paths.input_patterns.items() if name not in OVERLAP_INPUTS}
        check_truth_options(self._patterns, needs_mirror)
        self._is_identity = self._patterns.get("corr_a") == IDENTITY.name
        if self._is_identity:
            del self._patterns["corr_a"]
        if self._patterns and store is None:
            raise ValueError(f"{format_flag(min(self._patterns))} names files in --corr, which is not given.")
        self._store = store
        self._needs_mirror = needs_mirror
        self._has_two_shape_directories = paths.shapes_b is not None
        self._true_map_pattern = remove_array_suffix(map_pattern.partition(":")[0])
        # Among the maps, a file that is named like the map is the map, which would be scored against itself.
        self._is_among_maps = (
            store is not None and store.path.exists() and any(map(store.path.samefile, map_directories))
        )

    def find_sources(self, pair: Pair) -> dict[str, ArraySource]:
        """Return the pair's ground truth and masks by input name."""
        sources = {"corr_a": IDENTITY} if self._is_identity else {}
        store = self._store
        if store is None:
            return sources
        patterns = dict(self._patterns)
        if "corr_a" not in patterns and not self._is_identity:
            patterns |= self._find_default_patterns(store, pair)
        for name, pattern in patterns.items():
            sources[name] = store.require_source(pattern, pair, f"{format_flag(name)} needs it.")
        if self._needs_mirror and "corr_a" in patterns and "corr_a_sym" not in patterns:
            entry_pattern = store.get_entry_pattern(patterns["corr_a"])
            key_suffix = patterns["corr_a"].removeprefix(entry_pattern)
            if sources["corr_a"].name.endswith(BARYCENTRIC_SUFFIX):
                entry_pattern = remove_array_suffix(entry_pattern) + BARYCENTRIC_SUFFIX
            reason = "--symmetry needs it, or another pattern in --corr-a-sym."
            sources["corr_a_sym"] = store.require_source(get_mirrored_name(entry_pattern) + key_suffix, pair, reason)
        placeholders = [set(PLACEHOLDER.findall(patterns.get(name, ""))) for name in ("corr_a", "corr_b")]
        if placeholders == [{"{a}"}, {"{b}"}] and not pair.directory:  # one file per shape
            sources |= _find_cross_category_source(store, pair)
        return sources

    def _find_default_patterns(self, store: ArrayStore, pair: Pair) -> dict[str, str]:
        """Try a true map named like the map, then one file per shape, then a true map named like B."""
        if pair.directory and store.match_entries(PAIR_DIRECTORY_TRUTH, pair):
            return {"corr_a": PAIR_DIRECTORY_TRUTH}
        is_per_pair = has_both_shapes(self._true_map_pattern) or "{pair}" in self._true_map_pattern
        if is_per_pair and not self._is_among_maps and store.match_entries(self._true_map_pattern, pair):
            return {"corr_a": self._true_map_pattern}
        entries_a = store.match_entries("{a}", pair)
        entries_b = store.match_entries("{b}", pair)
        is_map_itself = self._is_among_maps and self._true_map_pattern == "{b}"
        if entries_b and entries_b[0].endswith(BARYCENTRIC_SUFFIX):
            return {"corr_a": "{b}" + BARYCENTRIC_SUFFIX}
        if entries_a and entries_b and not is_map_itself:
            return {"corr_a": "{a}", "corr_b": "{b}"}
        if entries_b and self._has_two_shape_directories and not is_map_itself:
            return {"corr_a": "{b}"}
        map_name = list_candidate_names(self._true_map_pattern, pair)[0]
        shape_pattern = "{b}" if entries_a or self._has_two_shape_directories else "{a}"
        example = PAIR_DIRECTORY_TRUTH + ".npy" if pair.directory else shape_pattern + ".vts"
        raise ValueError(
            f"--corr {store.path} has no ground truth for {map_name}: no file such as "
            f"{list_candidate_names(example, pair)[0]} or {map_name}.map. For other names, pass a pattern as --corr-a."
        )


def check_truth_options(values: Mapping[str, str], needs_mirror: bool) -> None:
    """Raise for an incomplete combination of the ground truth's options."""
    if "corr_b" in values and "corr_a" not in values:
        raise ValueError(
            "--corr-b needs --corr-a: row i of each names the same point, on B and on A. For a true map from A to B, "
            "pass --corr-a identity."
        )
    if needs_mirror and values.get("corr_a") == IDENTITY.name and "corr_a_sym" not in values:
        raise ValueError("--symmetry needs the mirrored ground truth. Pass it as --corr-a-sym.")
    if "corr_a_sym" in values and not needs_mirror:
        raise ValueError("--corr-a-sym has no effect without --symmetry point or --symmetry pair.")


def find_single_truth(files: Mapping[str, str], needs_mirror: bool) -> dict[str, ArraySource]:
    """Return the ground truth of `corrmetrics map`, from the files that its options name."""
    check_truth_options(files, needs_mirror)
    sources = {name: ArraySource(file) for name, file in files.items()}
    if "corr_a" not in files:
        return sources
    if files["corr_a"] == IDENTITY.name:
        return sources | {"corr_a": IDENTITY}
    file_a, key = split_file_key(files["corr_a"])
    if needs_mirror and "corr_a_sym" not in files:
        mirrored_file = get_mirrored_name(str(file_a))
        if not Path(mirrored_file).exists():
            raise ValueError(f"--symmetry needs the mirrored ground truth: {mirrored_file}, or a file in --corr-a-sym.")
        sources["corr_a_sym"] = ArraySource(mirrored_file if key is None else f"{mirrored_file}:{key}")
    if "corr_b" in files:
        return sources | _find_cross_category_file(file_a, split_file_key(files["corr_b"])[0])
    if has_two_columns(sources["corr_a"].read_indices()):
        sources["corr_a"] = ArraySource(files["corr_a"], column=0)
        sources["corr_b"] = ArraySource(files["corr_a"], column=1)
    return sources


def _find_cross_category_source(store: ArrayStore, pair: Pair) -> dict[str, ArraySource]:
    """Each category of DT4D has its own template, so per-shape files correspond only within a category."""
    category_a = pair.a.directory
    category_b = pair.b.directory
    if category_a == category_b:
        if not category_a and pair.a != pair.b and (store.path / CROSS_CATEGORY_DIRECTORY).is_dir():
            raise ValueError(
                f"--corr {store.path} has {CROSS_CATEGORY_DIRECTORY}, but the categories of {pair.a.name} and "
                f"{pair.b.name} are unknown. Keep a directory per category in --shapes or in --corr."
            )
        return {}
    name = f"{CROSS_CATEGORY_DIRECTORY}/{category_a}_{category_b}"
    entries = store.find_entries(name)
    if not entries:
        has_reverse = store.find_entries(f"{CROSS_CATEGORY_DIRECTORY}/{category_b}_{category_a}")
        hint = "Only the opposite direction has one: exchange A and B, or" if has_reverse else "To score other pairs,"
        raise ValueError(
            f"{pair.a.name} and {pair.b.name} are in different categories, so their ground truth needs "
            f"{store.path / name}.vts, which does not exist. {hint} list the pairs with --pairs."
        )
    check_unique([store.get_source(entry).name for entry in entries])
    return {"cross_category": store.get_source(entries[0])}


def _find_cross_category_file(file_a: Path, file_b: Path) -> dict[str, ArraySource]:
    """Return the cross-category file, if the two files are in different categories of a DT4D directory."""
    directory_a = _get_category_directory(file_a)
    directory_b = _get_category_directory(file_b)
    cross_directory = directory_a.parent / CROSS_CATEGORY_DIRECTORY
    if directory_a == directory_b or directory_a.parent != directory_b.parent or not cross_directory.is_dir():
        return {}
    file = cross_directory / f"{directory_a.name}_{directory_b.name}.vts"
    if not file.exists():
        raise ValueError(
            f"{file_a} and {file_b} are in different categories, so they need {file}, which does not exist."
        )
    return {"cross_category": ArraySource(str(file))}


def _get_category_directory(file: Path) -> Path:
    directory = file.absolute().parent
    return directory.parent if directory.name == "corres" else directory
