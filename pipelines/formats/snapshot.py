"""The snapshot: new Q and K rows of several sequences as Arrow, with all that explains them."""

import struct
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import torch
from pydantic import BaseModel

from analyzers.heads import Heads
from pipelines.formats.latent import Latent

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
        "resume": pa.string(),
        "samples": pa.large_binary(),
        "keep": pa.string(),
        "text": pa.string(),
        "tool_repeats": pa.int64(),
        "floor": pa.float64(),
    }
)
BUFFERS, ARRAYS = ("rows", "samples"), ("token_ids", "untrusted")  # columns that are not copied


class Layout(BaseModel, frozen=True, ser_json_inf_nan="constants"):
    """What the rows of a snapshot are. It travels in the schema's metadata."""

    model: str
    dtype: Literal["float16", "bfloat16", "float32"]  # the model's own
    heads: Heads
    rotary: dict[str, Any] | None = None  # the model's `rope_parameters`, already applied
    rotary_measured: bool = True  # if not, `heads.rotary` is unknown and no detector can run
    weights_digest: str | None = None  # identifies the model by its weights, whatever its name
    latent: Latent | None = None  # if rows have a latent key in place of keys. None are stored so

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    @property
    def row_shape(self) -> tuple[int, int, int]:
        layers, count, dim = self.heads.row_shape
        if self.latent:
            count = len(self.heads.heads) + self.latent.vectors(dim)
        return layers, count, dim

    @property
    def row_bytes(self) -> int:
        return prod(self.row_shape) * self.torch_dtype.itemsize

    @property
    def expanded(self) -> "Layout":
        """That of the same rows, once each head has its own key."""
        return self.model_copy(update={"latent": None})

    def up_projection(self, data: bytes, device: torch.device) -> torch.Tensor:
        """As `Latent.expand` takes it. A CPU multiplies faster in float32."""
        assert self.latent
        shape = len(self.heads.heads), len(self.heads.layers), -1, self.latent.rank
        matrices = torch.frombuffer(data, dtype=self.torch_dtype).view(shape)
        return matrices.float() if device.type == "cpu" else matrices.to(device)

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
        """A view of `rows` as [n, *row_shape]. Do not write to it."""
        flat = torch.frombuffer(memoryview(rows), dtype=self.torch_dtype)
        return flat.view(-1, *self.row_shape)


@dataclass
class Segment:
    """Consecutive rows of one sequence within one window: one record of a snapshot's table."""

    sequence: str
    start: int  # the position of the first row
    rows: pa.Buffer | None
    token_ids: np.ndarray | None = None
    step: int | None = None  # of the window that the rows belong to
    length: int | None = None  # the sequence's length in rows when that window ends
    traceparent: str | None = None
    untrusted: np.ndarray | None = None  # each row's mark (see `marks.py`); None: all are trusted
    ask: str | None = None  # an `EntryRequest` as JSON, if attention tokens are wanted
    resume: str | None = None  # the name of a checkpoint that has all rows before `start`
    samples: pa.Buffer | None = None  # with `resume`: the prompt's sampled rows before `start`
    keep: str | None = None  # a name under which to keep a checkpoint after these rows
    text: str | None = None  # of its tokens, if they are output and the model has a tokenizer
    tool_repeats: int | None = None  # that signal's value, in a conversation's prompt
    floor: float | None = None  # the lowest score at which its policy wants a passage


def as_buffer(rows: torch.Tensor) -> pa.Buffer:
    """The bytes of a contiguous CPU tensor, not copied."""
    return pa.py_buffer(rows.view(torch.uint8).numpy())


def encode(schema: pa.Schema, segments: list[Segment]) -> pa.Table:
    """Copies no rows: the segments' buffers become the chunks of their column."""
    columns = {name: [getattr(segment, name) for segment in segments] for name in schema.names}
    for name in columns.keys() & BUFFERS:
        columns[name] = pa.chunked_array(_as_chunks(columns[name]), pa.large_binary())
    return pa.table(columns, schema)


def take_apart(snapshot: pa.Table) -> tuple[list[pa.ChunkedArray], pa.Schema]:
    """For Ray. Its pickling of a whole table gives up the interpreter's lock dozens of times."""
    return snapshot.columns, snapshot.schema


def put_together(columns: list[pa.ChunkedArray], schema: pa.Schema) -> pa.Table:
    return pa.Table.from_arrays(columns, schema=schema)


def decode(snapshot: pa.Table | pa.RecordBatch) -> list[Segment]:
    """The segments' rows and token ids are views of the snapshot."""
    columns: dict[str, list[Any]] = {}
    for name in set(snapshot.column_names) & set(COLUMNS.names):
        column = snapshot[name]
        if name in BUFFERS:
            chunks = column.chunks if isinstance(snapshot, pa.Table) else [column]
            columns[name] = [rows for chunk in chunks for rows in _as_buffers(chunk)]
        elif name in ARRAYS:
            columns[name] = [np.asarray(cell.values) if cell.is_valid else None for cell in column]
        else:
            columns[name] = column.to_pylist()
    return [Segment(**{name: columns[name][i] for name in columns}) for i in range(len(snapshot))]


def _as_buffers(array: pa.Array) -> Iterator[pa.Buffer | None]:
    """Slices of the array's data. Indexing it would copy each value."""
    _, offsets, data = array.buffers()
    for i, valid in enumerate(array.is_valid().to_pylist(), array.offset):
        start, end = struct.unpack_from("2q", offsets, 8 * i)
        yield data[start:end] if valid else None


def _as_chunks(column: list[pa.Buffer | None]) -> Iterator[pa.Array]:
    """Buffers that are adjacent in memory share a chunk, as each chunk takes time to send."""
    runs: list[list[Any]] = []
    end: int | None = -1
    for rows in column:
        if end != (None if rows is None else rows.address):
            runs.append([])
        runs[-1].append(rows)
        end = None if rows is None else rows.address + rows.size
    for run in runs:
        if run[0] is None:
            yield pa.nulls(len(run), pa.large_binary())
        else:
            offsets = np.cumsum([0, *(rows.size for rows in run)], dtype=np.int64)
            buffers = pa.py_buffer(offsets), pa.foreign_buffer(run[0].address, offsets[-1], run)
            yield pa.Array.from_buffers(pa.large_binary(), len(run), [None, *buffers])


def window_end(position: int, prompt_length: int, interval: int) -> int:
    """The length at which the window that holds `position` ends, if the sequence gets that far."""
    if position < prompt_length:
        return prompt_length
    step = position - prompt_length + 2
    return prompt_length - 1 + -(-step // interval) * interval
