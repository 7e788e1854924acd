"""Parquet files and partitioned Parquet directories. Only the selected columns and the row names are loaded."""

import re
import warnings
from pathlib import Path
from typing import Any

from torch_corrmetrics._extras import import_optional
from torch_corrmetrics.io.columns import FileRows, ReadOptions, is_id_heading, parse_selection, select_data_columns
from torch_corrmetrics.io.errors import check_memory


def read_parquet(path: Path, selection: str | None, options: ReadOptions) -> FileRows:
    """Read flat columns as a table, or one list column as a vector per row."""
    pyarrow = import_optional("pyarrow", "files")
    try:
        return _read_dataset(_open_dataset(path), path, selection, options)
    except (pyarrow.ArrowNotImplementedError, pyarrow.ArrowTypeError) as error:
        raise ValueError(str(error)) from None


def _open_dataset(path: Path) -> Any:
    """Open the file, or the directory's files in numeric order: part-2 precedes part-10."""
    import pyarrow.dataset

    path.stat()  # raises the usual `FileNotFoundError`
    if not path.is_dir():
        return pyarrow.dataset.dataset(path, format="parquet")
    files = pyarrow.dataset.dataset(path, format="parquet", schema=pyarrow.schema([])).files
    files.sort(key=lambda file: re.sub(r"\d+", lambda number: number[0].zfill(20), file))
    # Partition keys are read as categorical columns, and so are not data.
    partitioning = pyarrow.dataset.HivePartitioning.discover(infer_dictionary=True)
    return pyarrow.dataset.dataset(files, format="parquet", partitioning=partitioning, partition_base_dir=str(path))


def _read_dataset(dataset: Any, path: Path, selection: str | None, options: ReadOptions) -> FileRows:
    metadata = dataset.schema.pandas_metadata or {}
    index_entries = metadata.get("index_columns", [])  # field names, or the description of a range
    index_fields = [field for field in dataset.schema if field.name in index_entries]
    has_multiindex_columns = len(metadata.get("column_indexes", [])) > 1
    fields = {
        _flatten_heading(field.name) if has_multiindex_columns else field.name: field
        for field in dataset.schema
        if field.name not in index_entries
    }
    kinds = {name: _classify_type(field.type) for name, field in fields.items()}
    data_names = _select_names(kinds, path, selection, options)
    vector_name = data_names[0] if data_names and kinds[data_names[0]] == "vector" else None

    loaded_names = set(data_names)
    if options.with_row_names:
        loaded_names |= {name for name, kind in kinds.items() if _may_name_rows(name, kind)}
    loaded_fields = {name: field for name, field in fields.items() if name in loaded_names}
    table = _load_columns(dataset, [*loaded_fields.values(), *index_fields])
    frame = _convert_to_frame(table, {name: field for name, field in loaded_fields.items() if name != vector_name})
    if vector_name is None:
        rows = select_data_columns(frame, selection, f"{path}:", options)
    else:
        values = _convert_vectors(vector_name, table[fields[vector_name].name])
        rows = FileRows(values, [frame[name] for name in frame], [vector_name])

    row_name_columns = [*rows.row_name_columns, *_read_index(table, index_entries, is_single_file=path.is_file())]
    partition_keys = dataset.partitioning.schema.names if path.is_dir() and any(path.glob("*=*")) else []
    has_names = index_fields or any(_may_name_rows(name, kinds[name]) for name in kinds.keys() - set(partition_keys))
    if partition_keys and options.with_row_names and not has_names:
        warnings.warn(
            f"The rows of {path} are grouped by {partition_keys[0]}, and have no id column. They are paired with the "
            "rows of other files in that order.",
            stacklevel=2,
        )
    omitted_columns = [name for name in fields if name not in rows.column_names and not name.startswith("__index")]
    return FileRows(rows.values, row_name_columns, rows.column_names, omitted_columns)


def _flatten_heading(name: str) -> str:
    """Convert the stored heading of a `MultiIndex` column from "('umap', 'x')" to "umap/x"."""
    return "/".join(level for level in re.findall(r"'([^']*)'", name) if level) or name


def _classify_type(data_type: Any) -> str:
    """Return "number", "vector", "text" (which includes categories and dates), "binary" or "unsupported"."""
    from pyarrow import types

    data_type = getattr(data_type, "storage_type", data_type)  # of an extension type, such as a tensor
    if types.is_list(data_type) or types.is_large_list(data_type) or types.is_fixed_size_list(data_type):
        return "vector" if _classify_type(data_type.value_type) in ("number", "vector") else "unsupported"
    if any(test(data_type) for test in (types.is_integer, types.is_floating, types.is_decimal, types.is_boolean)):
        return "number"
    if types.is_nested(data_type) or types.is_null(data_type):
        return "unsupported"
    return "binary" if "binary" in str(data_type) else "text"


def _select_names(kinds: dict[str, str], path: Path, selection: str | None, options: ReadOptions) -> list[str]:
    """Return the flat columns that may be data, or the one selected vector column."""
    names = list(kinds) if selection is None else parse_selection(selection, list(kinds))
    vector_names = [name for name in names if kinds[name] == "vector"]
    if vector_names and names == [selection]:
        return names
    if vector_names and options.content != "labels":
        raise ValueError(f"its column {vector_names[0]} contains lists. To read them, pass {path}:{vector_names[0]}")
    flat_names = [name for name in names if kinds[name] in ("number", "text")]
    if selection is not None and flat_names != names:
        name = next(name for name in names if name not in flat_names)
        raise ValueError(f"its column {name} contains neither numbers nor text")
    return flat_names


def _may_name_rows(name: str, kind: str) -> bool:
    return kind == "text" or (kind in ("number", "binary") and is_id_heading(name))


def _load_columns(dataset: Any, fields: list[Any]) -> Any:
    field_names = [field.name for field in fields]
    value_count = 0
    for fragment in dataset.get_fragments():
        for group_index in range(fragment.metadata.num_row_groups):
            row_group = fragment.metadata.row_group(group_index)
            for chunk in map(row_group.column, range(row_group.num_columns)):
                if chunk.path_in_schema.partition(".list.")[0] in field_names:
                    value_count += chunk.num_values
    check_memory(8 * value_count)
    return dataset.to_table(columns=field_names)


def _convert_to_frame(table: Any, fields: dict[str, Any]) -> Any:
    """Convert to NumPy-backed pandas columns, whatever dtypes the file's pandas metadata records."""
    columns = {name: _convert_column(table[field.name]) for name, field in fields.items()}
    return import_optional("pandas", "files").DataFrame(columns)


def _convert_column(column: Any) -> Any:
    from pyarrow import types

    if types.is_decimal(column.type):
        column = column.cast("float64")
    series = column.to_pandas()
    return series.map(repr) if _classify_type(column.type) == "binary" else series


def _convert_vectors(name: str, column: Any) -> Any:
    """Return a list column as an array `[n, ...]`."""
    from pyarrow import compute

    values = column.combine_chunks()
    shape = [len(values)]
    while _classify_type(values.type) == "vector":
        values = getattr(values, "storage", values)
        lengths = compute.list_value_length(values).fill_null(0).to_numpy()
        if not len(lengths):
            raise ValueError("the file contains no data rows")
        if (lengths != lengths[0]).any():
            index = (lengths != lengths[0]).argmax()
            raise ValueError(
                f"in its column {name}, list 1 has {lengths[0]} values, but list {index + 1} has {lengths[index]}"
            )
        shape.append(lengths[0])
        values = values.flatten()
    return _convert_column(values).to_numpy(copy=True).reshape(shape)


def _read_index(table: Any, index_entries: list[Any], is_single_file: bool) -> list[Any]:
    """Return the pandas index that is stored with the table, if there is one. Several levels are joined as text."""
    levels = [_convert_column(table[entry]) for entry in index_entries if isinstance(entry, str)]
    if len(levels) > 1:
        return [*levels, levels[0].astype(str).str.cat([level.astype(str) for level in levels[1:]], sep="/")]
    ranges = [range(entry["start"], entry["stop"], entry["step"]) for entry in index_entries if isinstance(entry, dict)]
    return levels + [index for index in ranges if is_single_file and len(index) == len(table)]
