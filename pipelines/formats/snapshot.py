"""The snapshot: new Q and K rows of several sequences as Arrow, with all that explains them."""

import struct
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from math import prod
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import torch
from pydantic import BaseModel

from analyzers.heads import Heads

# Rows in Ray's object store are read-only, and torch has no read-only tensors.
warnings.filterwarnings("ignore", "The given buffer is not writable", module=__name__)

VERSION = 1
COLUMNS = pa.schema(
    {
        "sequence": pa.string(),
        "start": pa.int64(),
        "rows": pa.large_binary(),
        "token_ids": pa.list_(pa.int32()),
        "step": pa.int64(),
        "length": pa.int64(),
        "traceparent": pa.string(),
        "untrusted": pa.list_(pa.uint8()),  # this column and those below may be absent
        "ask": pa.string(),
        "shared": pa.string(),
    }
)


class Layout(BaseModel, frozen=True, ser_json_inf_nan="constants"):
    """What the rows of a snapshot are. It travels in the schema's metadata."""

    model: str
    dtype: Literal["float16", "bfloat16", "float32"]  # the model's own
    heads: Heads
    rotary: dict[str, Any] | None = None  # the model's `rope_parameters`, already applied
    rotary_measured: bool = True  # if not, `heads.rotary` is unknown and no detector can run
    weights_digest: str | None = None  # identifies the model by its weights, whatever its name

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    @property
    def row_bytes(self) -> int:
        return prod(self.heads.row_shape) * self.torch_dtype.itemsize

    def to_schema(self) -> pa.Schema:
        metadata = {"headwatch.version": str(VERSION), "headwatch.layout": self.model_dump_json()}
        return COLUMNS.with_metadata(metadata)

    @classmethod
    def from_schema(cls, schema: pa.Schema) -> "Layout":
        version = (schema.metadata or {}).get(b"headwatch.version")
        if version is None:
            raise ValueError("this Arrow data is not a Headwatch snapshot")
        if int(version) > VERSION:
            raise ValueError(
                f"snapshot format {int(version)} is newer than {VERSION}: upgrade Headwatch"
            )
        return cls.model_validate_json(schema.metadata[b"headwatch.layout"])

    def tensor(self, rows: pa.Buffer) -> torch.Tensor:
        """A view of `rows` as [n, layers, heads + key heads, dim]. Do not write to it."""
        flat = torch.frombuffer(memoryview(rows), dtype=self.torch_dtype)
        return flat.view(-1, *self.heads.row_shape)


@dataclass
class Segment:
    """Consecutive rows of one sequence within one window: one record of a snapshot's table."""

    sequence: str
    start: int  # the position of the first row
    rows: pa.Buffer | None  # None for a `shared` piece, whose rows travel beside the snapshot
    token_ids: np.ndarray | None = None
    step: int | None = None  # of the window that the rows belong to
    length: int | None = None  # the sequence's length in rows when that window ends
    traceparent: str | None = None
    untrusted: np.ndarray | None = None  # each row's mark (see `syntax.py`); None: all are trusted
    ask: str | None = None  # an `EntryRequest` as JSON, if attention tokens are wanted
    shared: str | None = None  # the key of a piece: rows of a cached prefix that sequences share


def as_buffer(rows: torch.Tensor) -> pa.Buffer:
    """The bytes of a contiguous CPU tensor, not copied."""
    return pa.py_buffer(rows.view(torch.uint8).numpy())


def encode(schema: pa.Schema, segments: list[Segment]) -> pa.Table:
    """Copies no rows: each segment's buffer becomes one chunk of the column."""
    columns = {name: [getattr(segment, name) for segment in segments] for name in schema.names}
    rows = pa.chunked_array(_as_chunks(columns.pop("rows")), pa.large_binary())
    return pa.table({**columns, "rows": rows}, schema)


def decode(snapshot: pa.Table | pa.RecordBatch) -> list[Segment]:
    """The segments' rows and token ids are views of the snapshot."""
    lists = [name for name in ("token_ids", "untrusted") if name in snapshot.column_names]
    segments = snapshot.drop_columns(["rows", *lists]).to_pylist()
    for name in lists:
        for fields, cell in zip(segments, snapshot[name], strict=True):
            fields[name] = cell.values.to_numpy(zero_copy_only=False) if cell.is_valid else None
    chunks = snapshot["rows"].chunks if isinstance(snapshot, pa.Table) else [snapshot["rows"]]
    buffers = [rows for chunk in chunks for rows in _as_buffers(chunk)]
    return [Segment(**fields, rows=rows) for fields, rows in zip(segments, buffers, strict=True)]


def _as_buffers(array: pa.Array) -> Iterator[pa.Buffer | None]:
    """Slices of the array's data. Indexing it would copy each value."""
    _, offsets, data = array.buffers()
    for i, valid in enumerate(array.is_valid().to_pylist(), array.offset):
        start, end = struct.unpack_from("2q", offsets, 8 * i)
        yield data[start:end] if valid else None


def _as_chunks(column: list[pa.Buffer | None]) -> Iterator[pa.Array]:
    for absent, run in groupby(column, lambda rows: rows is None):
        if absent:  # one chunk for the whole run, since an Arrow stream has a message for each
            yield pa.nulls(len([*run]), pa.large_binary())
        else:
            yield from map(_as_array, run)


def _as_array(rows: pa.Buffer) -> pa.Array:
    offsets = pa.py_buffer(np.array([0, rows.size], np.int64))
    return pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, rows])


def window_end(position: int, prompt_length: int, interval: int) -> int:
    """The length at which the window that holds `position` ends, if the sequence gets that far."""
    if position < prompt_length:
        return prompt_length
    step = position - prompt_length + 2
    return prompt_length - 1 + -(-step // interval) * interval
