"""Two habits of every file that we store: it appears whole or not at all, and it states its format version."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pipeline.errors import UserError


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary name to write to. It becomes `path` only if the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, record: dict[str, Any]) -> None:
    with atomic(path) as partial:
        partial.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")


def parse_record(text: str | bytes, path: Path, stamp: dict[str, Any]) -> dict[str, Any]:
    """Parse JSON that came from `path`, and insist on its `stamp`: the format's name and latest version."""
    try:
        record = json.loads(text)
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). Restore it from a copy.") from None
    if not isinstance(record, dict) or record.get("format") != stamp["format"]:
        raise UserError(f"{path} is not in the format {stamp['format']!r}. Check the path.")
    if record.get("version") not in range(1, stamp["version"] + 1):
        raise UserError(
            f"{path} has format version {record.get('version')}, and this code reads up to {stamp['version']}. "
            "Update STVLA."
        )
    return record
