"""Parsing of `FILE:KEY` arguments, and the mapping from a path to its file format."""

import os
from pathlib import Path

type PathLike = str | os.PathLike[str]

COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz")
ARCHIVE_FORMATS = (".npz", ".mat", ".pt", ".pth")
ARRAY_FORMATS = (".npy", *ARCHIVE_FORMATS, ".h5ad", ".zarr", ".parquet", ".mtx")  # any other file is a text table
DIRECTORY_FORMATS = (".zarr", ".parquet")
ZARR_METADATA_FILES = ("zarr.json", ".zgroup", ".zarray")


def split_file_key(path: PathLike) -> tuple[Path, str | None]:
    """Split `FILE:KEY`. Both parts may contain colons, so the file is the shortest prefix that exists."""
    argument = os.fspath(path)
    if os.path.exists(argument):
        return Path(argument), None
    for offset, character in enumerate(argument):
        if character != ":":
            continue
        file = Path(argument[:offset])
        if os.path.isfile(file) or (offset and os.path.isdir(file) and get_format(file) in DIRECTORY_FORMATS):
            return file, argument[offset + 1 :]
    return Path(argument), None


def get_format(file: Path) -> str:
    """Return the lower-case extension, ignoring a compression suffix. A directory is identified by its content."""
    if os.path.isdir(file):
        if any((file / name).exists() for name in ZARR_METADATA_FILES):
            return ".zarr"
        if any(file.glob("*.parquet")) or any(file.glob("*=*/**/*.parquet")):
            return ".parquet"
    if file.suffix.lower() in COMPRESSION_SUFFIXES:
        file = file.with_suffix("")
    return file.suffix.lower()
