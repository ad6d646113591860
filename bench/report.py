"""Progress, tables and JSON in plain text, so that a bare install on a GPU machine can run the benchmark."""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

Item = TypeVar("Item")


def check_writable(*files: str | None) -> None:
    """Raise if an output file cannot be written, so that a run fails before minutes of measuring."""
    for file in files:
        if file not in (None, "-") and (
            Path(str(file)).is_dir() or not os.access(Path(str(file)).parent, os.W_OK)
        ):
            raise ValueError(f"cannot write {file}")


def with_progress(items: Sequence[tuple[str, Item]]) -> Iterator[Item]:
    """Yield each item after printing its name. A progress bar's redrawing thread would disturb timings."""
    for number, (name, item) in enumerate(items, 1):
        print(f"[{number}/{len(items)}] {name}", file=sys.stderr, flush=True)
        yield item


def show_row(row: dict[str, Any]) -> None:
    print("   ", ", ".join(f"{name}: {value}" for name, value in row.items()), file=sys.stderr, flush=True)


def table(rows: Sequence[dict[str, Any]]) -> str:
    """Return the rows as a Markdown table with aligned columns."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, *([str(row.get(column, "")) for column in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def duration(seconds: float) -> str:
    unit, scale = ("s", 1.0) if seconds >= 0.9995 else ("ms", 1e3) if seconds >= 0.9995e-3 else ("us", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def emit(data: Any, text: str, json_file: str | None) -> None:
    print(json.dumps(data, indent=1) if json_file == "-" else text)
    save(data, json_file)


def save(data: Any, json_file: str | None) -> None:
    if json_file not in (None, "-"):
        Path(str(json_file)).write_text(json.dumps(data, indent=1))
