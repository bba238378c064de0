"""Reads recorded traffic: when each request came, and how long its prompt and its answer were."""

import csv
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from pd_operator.loadgen.workload import Recorded

MAX_FILE_BYTES = 2**31
MAX_REQUESTS = 1_000_000
MAX_TOKENS = 2**21

_Length = Annotated[int, Field(ge=0, le=MAX_TOKENS)]


class TraceError(Exception):
    """The message says what is wrong, and on which line."""


class _AzureRow(BaseModel):
    # Left to itself, pydantic would take a spreadsheet's day number for seconds since 1970.
    time: Annotated[datetime, BeforeValidator(datetime.fromisoformat)] = Field(alias="TIMESTAMP")
    prompt_tokens: _Length = Field(alias="ContextTokens")
    output_tokens: _Length = Field(alias="GeneratedTokens")


class _MooncakeLine(BaseModel):
    timestamp: float = Field(allow_inf_nan=False)
    """In milliseconds."""
    input_length: _Length
    output_length: _Length
    hash_ids: tuple[int, ...] = ()


def read_trace(path: Path, count: int | None = None) -> list[Recorded]:
    """The file's first `count` requests, or all of them, in order of time and starting at 0 s."""
    read = {".csv": _azure, ".jsonl": _mooncake}.get(path.suffix.lower())
    if read is None:
        raise TraceError("its name must end in .csv for Azure's format, or .jsonl for Mooncake's")
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise TraceError(f"it is larger than {MAX_FILE_BYTES >> 30} GiB")
        with path.open(encoding="utf-8-sig", newline="") as file:
            wanted = islice(read(file), count)
            requests = sorted(islice(wanted, MAX_REQUESTS + 1), key=lambda each: each.seconds)
    except (OSError, UnicodeError, csv.Error) as error:
        raise TraceError(str(error)) from None
    if not requests:
        raise TraceError("it has no requests")
    if len(requests) > MAX_REQUESTS:
        raise TraceError(f"it has more than {MAX_REQUESTS:,} requests; ask for fewer")
    return [each._replace(seconds=each.seconds - requests[0].seconds) for each in requests]


def _azure(lines: Iterable[str]) -> Iterator[Recorded]:
    rows = csv.DictReader(lines, restval="")
    columns = [str(field.alias) for field in _AzureRow.model_fields.values()]
    if not set(columns) <= set(rows.fieldnames or ()):
        raise TraceError(f"its first line must name {', '.join(columns)}, separated by commas")
    for fields in rows:
        if None in fields:
            raise TraceError(f"line {rows.line_num}: it has more fields than the first line names")
        if not any(fields.values()):
            continue
        try:
            row = _AzureRow.model_validate(fields)
        except ValidationError as error:
            raise _on_line(rows.line_num, error) from None
        time = row.time.replace(tzinfo=row.time.tzinfo or UTC)
        yield Recorded(time.timestamp(), row.prompt_tokens, row.output_tokens)


def _mooncake(lines: Iterable[str]) -> Iterator[Recorded]:
    for number, text in enumerate(lines, 1):
        if not text.strip():
            continue
        try:
            line = _MooncakeLine.model_validate_json(text)
        except ValidationError as error:
            raise _on_line(number, error) from None
        yield Recorded(line.timestamp / 1000, line.input_length, line.output_length, line.hash_ids)


def _on_line(number: int, error: ValidationError) -> TraceError:
    first = error.errors()[0]
    return TraceError(
        ": ".join([f"line {number}", *map(str, first["loc"][:1]), first["msg"][:200]])
    )
