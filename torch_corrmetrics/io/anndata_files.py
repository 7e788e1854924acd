"""AnnData stores (.h5ad and Zarr). `anndata.io` decodes the elements; only the selected ones are loaded."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch_corrmetrics._extras import import_optional
from torch_corrmetrics.io.columns import FileRows, ReadOptions, parse_selection, select_data_columns
from torch_corrmetrics.io.errors import check_memory, format_names
from torch_corrmetrics.io.paths import get_format


class LazyFrame(NamedTuple):
    """A stored data frame, as functions that load one column or the index."""

    column_loaders: dict[str, Callable[[], Any]]
    load_index: Callable[[], Any] | None


def read_anndata(path: Path, key: str | None, options: ReadOptions) -> FileRows:
    """Read the element `key`, such as `X` or `obsm/X_umap`, or columns of a data frame, such as `obs/x,y`."""
    with _open_store(path) as root:
        elements = _list_elements(root)
        element_name, selection = _split_key(key or "", elements)
        if element_name is None:
            problem = "it contains several arrays" if key is None else f"it has no element {key!r}"
            raise ValueError(f"{problem}. Select one as {path.name}:NAME, among: {_format_keys(elements)}")
        element = elements[element_name]
        if _is_frame(element):
            rows = _read_columns(element, selection, f"{path}:{element_name}/", options)
        else:
            rows = FileRows(_read_element(element))
        load_index = _open_frame(root["obs"]).load_index if options.with_row_names else None
        return rows._replace(row_name_columns=[] if load_index is None else [load_index()])


def list_anndata_keys(path: Path) -> list[str]:
    """Return the keys of the elements that have one row per observation."""
    with _open_store(path) as root:
        return list(_list_elements(root))


@contextmanager
def _open_store(path: Path) -> Iterator[Any]:
    anndata = import_optional("anndata", "files")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", anndata.OldFormatWarning)
        if get_format(path) == ".zarr":
            path.stat()  # raises the usual `FileNotFoundError`
            yield import_optional("zarr", "files").open_group(path, mode="r")
        else:
            with path.open("rb") as stream, import_optional("h5py", "files").File(stream) as root:
                yield root


def _list_elements(root: Any) -> dict[str, Any]:
    if "obs" not in root or not _is_frame(root["obs"]):
        raise ValueError("it is not an AnnData store, or is from before anndata 0.7. Save it again with anndata")
    elements = {name: root[name] for name in ("X", "raw/X") if name in root}
    for group_name in ("layers", "obsm"):
        if group_name in root:
            elements |= {f"{group_name}/{name}": member for name, member in _list_members(root[group_name]).items()}
    elements["obs"] = root["obs"]
    return {name: element for name, element in elements.items() if element.attrs.get("encoding-type") != "null"}


def _list_members(group: Any) -> dict[str, Any]:
    """Return the unread members of a stored dict. From encoding 0.2.0, the keys are stored as an array."""
    if group.attrs.get("encoding-version", "0.1.0") == "0.1.0":
        return {name: group[name] for name in sorted(group)}
    return {str(name): group[f"item_{index}"] for index, name in enumerate(_read_element(group["keys"]))}


def _split_key(key: str, elements: dict[str, Any]) -> tuple[str | None, str | None]:
    """Split `key` into an element name and a column selection. Both may contain slashes."""
    if key in elements and key != "obs":
        return key, None
    for name in sorted(elements, key=len, reverse=True):
        if key.startswith(f"{name}/") and _is_frame(elements[name]):
            return name, key.removeprefix(f"{name}/")
    return ("obs", key) if key and set(key.split(",")) <= set(_list_obs_columns(elements)) else (None, None)


def _list_obs_columns(elements: dict[str, Any]) -> list[str]:
    return list(_open_frame(elements["obs"]).column_loaders)


def _format_keys(elements: dict[str, Any]) -> str:
    keys = [name for name in elements if name != "obs"]
    keys += [f"obs/{name}" for name in _list_obs_columns(elements)]
    return format_names(keys, 40)


def _is_frame(element: Any) -> bool:
    return element.attrs.get("encoding-type") == "dataframe"


def _open_frame(group: Any) -> LazyFrame:
    """Locate the columns and the index in the encodings 0.2.0 and 0.3.0. Any other encoding is loaded whole."""
    version = group.attrs["encoding-version"]
    if version == "0.2.0":
        member_names = {str(name): str(name) for name in group.attrs["column-order"]}
        index_member = group.attrs["_index"]
    elif version == "0.3.0":
        index_position = group.attrs.get("df:index")
        names = enumerate(_read_element(group["columns"]))
        member_names = {str(name): f"column_{position}" for position, name in names if position != index_position}
        index_member = None if index_position is None else f"column_{index_position}"
    else:
        frame = _read_element(group)
        return LazyFrame({str(name): frame[name].array.copy for name in frame}, frame.index.copy)

    def load_member(member_name: str) -> Any:
        return _read_element(group[member_name])

    column_loaders: dict[str, Any] = {name: partial(load_member, member) for name, member in member_names.items()}
    return LazyFrame(column_loaders, None if index_member is None else partial(load_member, index_member))


def _read_columns(group: Any, selection: str | None, selection_prefix: str, options: ReadOptions) -> FileRows:
    column_loaders = _open_frame(group).column_loaders
    names = list(column_loaders) if selection is None else parse_selection(selection, list(column_loaders))
    frame = import_optional("pandas", "files").DataFrame({name: column_loaders[name]() for name in names})
    return select_data_columns(frame, selection, selection_prefix, options)


def _read_element(element: Any) -> Any:
    check_memory(_count_bytes(element))
    try:
        return import_optional("anndata.io", "files").read_elem(element)
    except (MemoryError, ImportError):
        raise
    except Exception as error:  # anndata's exception for an unknown encoding is private, and derives from `Exception`
        raise ValueError(f"anndata cannot decode {element.name}: {error}") from None


def _count_bytes(element: Any) -> int:
    if hasattr(element, "dtype"):
        return element.size * element.dtype.itemsize
    return sum(_count_bytes(element[name]) for name in element)
