"""Columns out of a data set's Parquet files, and a cache for what takes long to learn about many files."""

import hashlib
import io
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from huggingface_hub import cached_assets_path
from PIL import Image

from pipeline.data.episode import unreadable
from pipeline.errors import UserError
from pipeline.files import atomic

Arrays = dict[str, np.ndarray]
FEW_FILES = 100  # these are read faster than it is worth caching
GROUP = 500  # files that Arrow reads at a time. It takes far more memory per file than the numbers that we keep.


def remembered(paths: Sequence[Path], question: object, answer: Callable[[], Arrays]) -> Arrays:
    """`answer()`, or what it gave last time if none of the files has changed. Nothing is written beside the data."""
    if len(paths) <= FEW_FILES:
        return answer()
    key = hashlib.sha256(repr(question).encode())
    for path in paths:
        status = path.stat() if path.exists() else None
        key.update(repr((str(path), status and (status.st_size, status.st_mtime_ns, status.st_ctime_ns))).encode())
    cache = cached_assets_path("stvla", "index", "1") / f"{key.hexdigest()}.npz"
    if not cache.exists():
        arrays = answer()
        with atomic(cache) as temporary, temporary.open("wb") as file:
            np.savez(file, **arrays)  # type: ignore[arg-type]
    with np.load(cache) as file:
        return dict(file)


def open_table(path: Path) -> pq.ParquetFile:
    try:
        return pq.ParquetFile(path)
    except (pa.ArrowException, OSError) as error:
        raise unreadable(path, str(error).partition(".")[0]) from None


def read_columns(paths: Sequence[Path], columns: Sequence[str]) -> Arrays:
    """The rows of all the files, as one (rows, width) array per column. "table" says which file each row is from."""
    groups: list[Arrays] = []
    for first in range(0, len(paths), GROUP):
        files = paths[first : first + GROUP]
        try:
            table = ds.dataset(list(map(str, files))).to_table([*columns, "__fragment_index"])
        except (pa.ArrowException, OSError) as error:  # Arrow does not always say in which file, so ask each
            for path in files:
                if absent := set(columns) - set(open_table(path).schema_arrow.names):
                    raise UserError(f"{path} has no column {min(absent)}. Mend meta/info.json or the file.") from None
            raise UserError(f"a table in {files[0].parent} differs from the rest ({error}). Mend it.") from None
        group = {"table": table["__fragment_index"].to_numpy() + first}
        for name in columns:
            values, widths = table[name], np.ones(len(table))
            if pa.types.is_nested(values.type):
                values, widths = pc.list_flatten(values, recursive=True), pc.list_value_length(values).to_numpy()
            usual = groups[0][name].shape[1] if groups else np.median(np.nan_to_num(widths))
            if (odd := np.flatnonzero(widths != usual)).size:
                raise UserError(
                    f"{paths[group['table'][odd[0]]]} has a row whose {name} is not {usual:g} wide. Mend it."
                )
            group[name] = values.to_numpy().reshape(len(table), -1)
        groups.append(group)
    return {name: np.concatenate([group[name] for group in groups]) for name in groups[0]}


def read_pictures(path: Path, column: str, rows: np.ndarray, frames: Sequence[int]) -> np.ndarray:
    """Pictures that are embedded in a table. `rows` says in which row each of the episode's frames is."""
    with open_table(path) as file:
        sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
        starts, wanted = np.cumsum([0, *sizes]), rows[list(frames)]
        first, last = np.searchsorted(starts, [wanted.min(), wanted.max()], side="right") - 1
        try:
            table = file.read_row_groups(range(first, last + 1), [column], use_threads=False)
            cells = [table[column][int(row - starts[first])].as_py() for row in wanted]
            encoded = [cell["bytes"] if isinstance(cell, dict) else cell for cell in cells]  # a struct, or bare bytes
            return np.stack([np.asarray(Image.open(io.BytesIO(each)).convert("RGB")) for each in encoded])
        except (pa.ArrowException, OSError, KeyError):
            raise unreadable(path, f"a picture in {column} does not decode") from None
