"""Finding the pairs of a dataset, and the files of each pair."""

from collections.abc import Collection
from pathlib import Path

from torch_corrmetrics.cli import format_flag
from torch_corrmetrics.cli.maps.array_sources import ArraySource, ArrayStore
from torch_corrmetrics.cli.maps.layouts import NamedShapes, detect_layout
from torch_corrmetrics.cli.maps.methods import SHAPE_PLACEHOLDER, Method, find_methods, parse_method_values
from torch_corrmetrics.cli.maps.options import DatasetPaths
from torch_corrmetrics.cli.maps.pair_files import IDENTITY, OVERLAP_INPUTS, PairFiles
from torch_corrmetrics.cli.maps.patterns import (
    PLACEHOLDER,
    Pair,
    has_both_shapes,
    is_a_first,
    list_candidate_names,
    matches_pattern,
    remove_array_suffix,
)
from torch_corrmetrics.cli.maps.truth_files import TruthLocator
from torch_corrmetrics.cli.report import UNNAMED
from torch_corrmetrics.io.errors import format_names


class DatasetIndex:
    """The pairs to score, and the methods to score on them.

    Args:
        paths: the dataset's locations.
        needs_mirror: whether the mirrored ground truth is needed.
        reverse_maps: whether each pair's reverse map is "required", "optional" or "unused".

    Attributes:
        methods: by name. A single method may be `UNNAMED`.
        pairs: sorted by A and then by B.
        is_a_first: whether A precedes B in the file of `--pairs`.
        unused_entries: the entries among the maps that belong to no pair.
        input_files: what an output must not overwrite, including the shapes and maps of unlisted pairs.
    """

    def __init__(self, paths: DatasetPaths, needs_mirror: bool, reverse_maps: str) -> None:
        self._paths = paths
        self._layout = detect_layout(paths)
        self.methods = find_methods(paths, self._layout.mesh_paths, self._layout.default_pattern)
        self._map_stores = {name: method.maps for name, method in self.methods.items() if method.maps is not None}
        self._check_patterns()
        shared_pattern = parse_method_values("--pattern", paths.map_patterns, self.methods).get(UNNAMED)
        map_pattern = shared_pattern or next(iter(self.methods.values())).map_pattern
        self.is_a_first = is_a_first(map_pattern)

        corr = None if paths.corr is None else ArrayStore("--corr", paths.corr, self._layout.mesh_paths)
        if corr is not None and isinstance(self._layout, NamedShapes):
            self._layout.infer_categories(corr)
        map_directories = [store.path for store in self._map_stores.values()]
        truth_locator = TruthLocator(paths, corr, map_pattern, map_directories, needs_mirror)
        if paths.pairs is None:
            categories = dict.fromkeys(self._find_predicted_pairs(), "")
        else:
            categories = self._read_pair_list(paths.pairs, has_shared_pattern=shared_pattern is not None)

        pairs = sorted(categories, key=Pair.get_labels)
        with_reverse = {
            name: self._uses_reverse_maps(method, pairs, reverse_maps) for name, method in self.methods.items()
        }
        self.pairs = []
        for pair in pairs:
            predictions = {
                name: self._find_prediction(method, pair, with_reverse[name]) for name, method in self.methods.items()
            }
            truth = truth_locator.find_sources(pair)
            self.pairs.append(
                PairFiles(pair.a.path, pair.b.path, truth, predictions, categories[pair], pair.get_labels())
            )

        self.input_files: list[str | Path] = [*self._layout.mesh_paths, *([paths.pairs] if paths.pairs else [])]
        self.input_files += [file for pair_files in self.pairs for file in pair_files.list_files()]
        self.unused_entries: list[str] = []
        for name, store in self._map_stores.items():
            self._record_unused_entries(store, self.methods[name].map_pattern, pairs)

    def _check_patterns(self) -> None:
        is_named_layout = isinstance(self._layout, NamedShapes)
        for name, store in self._map_stores.items():
            pattern = self.methods[name].map_pattern
            entry_pattern = store.get_entry_pattern(pattern)
            if is_named_layout and (entry_pattern.count("{a}") > 1 or entry_pattern.count("{b}") != 1):
                raise ValueError(
                    f"--pattern must contain {{a}} and {{b}} once each, before any :KEY, as "
                    f"{NamedShapes.default_pattern!r} does, but is {pattern!r}."
                )
        for name, pattern in self._paths.input_patterns.items():
            is_identity = name == "corr_a" and pattern == IDENTITY.name
            if is_named_layout and not is_identity and not PLACEHOLDER.search(pattern):
                raise ValueError(
                    f"{format_flag(name)} takes a pattern, with {{a}} or {{b}} in it, but got {pattern!r}."
                )

    def _read_pair_list(self, path: Path, has_shared_pattern: bool) -> dict[Pair, str]:
        orders = {is_a_first(self.methods[name].map_pattern) for name in self._map_stores}
        if len(orders) > 1 and not has_shared_pattern:
            raise ValueError(
                f"The patterns differ in whether {{a}} or {{b}} comes first, so {path} could mean either. "
                "Add a --pattern without a method's name, in the order of that file."
            )
        return self._layout.read_pair_list(path, self.is_a_first)

    def _find_predicted_pairs(self) -> Collection[Pair]:
        """Return the pairs for which any method has a map; without maps, the layout's default pairs."""
        if not self._map_stores:
            if not (default_pairs := self._layout.list_default_pairs()):
                raise ValueError(f"--shapes {self._paths.shapes} contains only one shape, so there is no pair.")
            return default_pairs
        pairs: set[Pair] = set()
        for name, store in self._map_stores.items():
            pattern = self.methods[name].map_pattern
            mapped_pairs = self._layout.find_mapped_pairs(store, pattern)
            if not mapped_pairs:
                example = list_candidate_names(store.get_entry_pattern(pattern), self._layout.get_example_pair())[0]
                entries = store.list_entries(example.count("/"))
                content = f"contains {format_names(entries, 4)}" if entries else "is empty"
                self._check_unknown_maps(store, pattern, entries)
                raise ValueError(
                    f"--maps {store.path} has no map named like {example}; it {content}. Set --pattern to match."
                )
            pairs.update(mapped_pairs)
        return pairs

    def _uses_reverse_maps(self, method: Method, pairs: Collection[Pair], reverse_maps: str) -> bool:
        if method.maps is None or reverse_maps == "unused" or not has_both_shapes(method.map_pattern):
            return False
        store = method.maps
        return reverse_maps == "required" or all(
            store.match_entries(method.map_pattern, pair.reverse()) for pair in pairs
        )

    def _find_prediction(self, method: Method, pair: Pair, with_reverse: bool) -> dict[str, ArraySource]:
        if self._paths.pairs is None:
            reason = "All methods are scored on the same pairs. To choose them, pass --pairs."
        else:
            reason = f"{self._paths.pairs} lists that pair."
        sources = {}
        if method.maps is not None:
            sources["map"] = method.maps.require_source(method.map_pattern, pair, reason)
            if with_reverse:
                reverse_reason = "bijectivity_error needs the reverse of each map."
                sources["reverse_map"] = method.maps.require_source(method.map_pattern, pair.reverse(), reverse_reason)
        overlap_store = method.maps or method.shape_arrays["feat"].store
        for name, pattern in self._paths.input_patterns.items():
            if name in OVERLAP_INPUTS:
                sources[name] = overlap_store.require_source(pattern, pair, f"{format_flag(name)} needs it.")
        for prefix, (store, pattern) in method.shape_arrays.items():
            for side in "ab":
                side_pattern = pattern.replace(SHAPE_PLACEHOLDER, f"{{{side}}}")
                sources[f"{prefix}_{side}"] = store.require_source(side_pattern, pair, reason)
        return sources

    def _record_unused_entries(self, store: ArrayStore, pattern: str, pairs: Collection[Pair]) -> None:
        patterns = [pattern, *self._paths.input_patterns.values()]
        used_entries = {entry for text in patterns for pair in pairs for entry in store.match_entries(text, pair)}
        depths = {entry.count("/") for pair in pairs for entry in store.match_entries(pattern, pair)}
        entries = dict.fromkeys(entry for depth in depths for entry in store.list_entries(depth))
        unused_entries = [entry for entry in entries if entry not in used_entries]
        self.unused_entries += unused_entries
        self.input_files += [
            store.get_source(entry).name for entry in unused_entries if self._is_map(store, pattern, entry)
        ]
        if self._paths.pairs is None:
            self._check_unknown_maps(store, pattern, unused_entries)

    def _check_unknown_maps(self, store: ArrayStore, pattern: str, unused_entries: Collection[str]) -> None:
        """Raise for an unused entry that looks like a map, because skipping it would silently change the dataset."""
        for entry in unused_entries:
            if self._is_map(store, pattern, entry):
                raise ValueError(
                    f"The map {store.get_source(entry).name} matches --pattern {pattern!r}, but names "
                    f"{self._layout.describe_names()}. To skip it, list the pairs with --pairs."
                )

    def _is_map(self, store: ArrayStore, pattern: str, entry: str) -> bool:
        stem = remove_array_suffix(entry)
        is_truth = self._layout.is_shape_name(stem) or stem.endswith(".sym")
        return not is_truth and matches_pattern(store.get_entry_pattern(pattern), entry)
