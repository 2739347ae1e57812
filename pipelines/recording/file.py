"""The recording: a folder with one Arrow stream a sequence, of its segments and then its report."""

import os
import struct
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from zlib import crc32

import numpy as np
import pyarrow as pa
import torch
from pyarrow import fs
from pydantic import BaseModel, Field

from pipelines.errors import UserError
from pipelines.formats.marks import ORIGIN, Marks, Source
from pipelines.formats.snapshot import Layout, Segment, decode, encode
from pipelines.policy.report import Subject
from pipelines.policy.rules import RECORDED, Policy
from pipelines.recording.folder import Folder

VERSION = 2
VERSION_KEY, HEADER_KEY = b"headwatch.recording", b"headwatch.header"
COLUMNS = ["sequence", "start", "rows", "token_ids", "step", "length", "untrusted"]  # a snapshot's
COLUMNS += ["text", "tool_repeats"]  # since version 2
TRAILER = pa.field("trailer", pa.large_string())  # null but in the last batch
STREAM_START, STREAM_END = b"\xff" * 4, b"\xff" * 4 + b"\0" * 4
CHECKSUM = struct.Struct("<I")  # after the stream: the CRC-32 of all before it


class Unreadable(UserError):
    """A file that is damaged, or no part of a recording."""


class Header(BaseModel, frozen=True):
    """What is known of a sequence when it begins. It is in the schema's metadata."""

    subject: Subject
    prompt_length: int = Field(ge=1)
    policy: Policy
    rank: int = Field(ge=1)
    svd_method: str


class Trailer(BaseModel, frozen=True, ser_json_bytes="base64", val_json_bytes="base64"):
    output_ids: list[int]
    report: dict[str, Any]
    origins: bytes = b""  # these two are the prompt's `Marks`, since version 2
    sources: Sequence[Source] = ()

    @classmethod
    def of(cls, output_ids: list[int], report: dict[str, Any], marks: Marks | None) -> "Trailer":
        origins, sources = (marks.origins.tobytes(), marks.sources) if marks else (b"", ())
        return cls(output_ids=output_ids, report=report, origins=origins, sources=sources)

    @property
    def marks(self) -> Marks | None:
        return Marks(np.frombuffer(self.origins, ORIGIN), self.sources) if self.origins else None


class Encoder:
    """The bytes of one sequence's file: call `start`, then `segment` for each, and then `end`."""

    def __init__(self, layout: Layout, header: Header) -> None:
        snapshot = layout.to_schema()
        own = {VERSION_KEY: str(VERSION), HEADER_KEY: header.model_dump_json()}
        self.columns = pa.schema(map(snapshot.field, COLUMNS), snapshot.metadata | own)
        self.checksum = 0

    def start(self) -> pa.Buffer:
        return self._checksummed(self.columns.append(TRAILER).serialize())

    def segment(self, segment: Segment, trailer: str | None = None) -> pa.Buffer:
        (batch,) = encode(self.columns, [segment]).to_batches()
        batch = batch.append_column(TRAILER, pa.array([trailer], TRAILER.type))
        return self._checksummed(batch.serialize())

    def end(self, trailer: Trailer) -> bytes:
        batch = self.segment(Segment("", 0, None), trailer.model_dump_json())
        return batch.to_pybytes() + STREAM_END + CHECKSUM.pack(crc32(STREAM_END, self.checksum))

    def _checksummed(self, data: pa.Buffer) -> pa.Buffer:
        self.checksum = crc32(data, self.checksum)
        return data


@dataclass(eq=False)
class RecordedSequence:
    """One choice of one prompt, with its queries and keys as the model's attention took them."""

    header: Header = field(repr=False)
    layout: Layout = field(repr=False)
    segments: list[Segment] = field(repr=False)
    output_ids: list[int] = field(repr=False)  # the last has no row, since no step reads it
    report: dict[str, Any] = field(repr=False)
    marks: Marks | None = field(default=None, repr=False)

    @cached_property
    def token_ids(self) -> list[int]:
        """The token of each row: the prompt's, and then the output's."""
        return [token for each in self.segments for token in np.asarray(each.token_ids).tolist()]

    @property
    def prompt_length(self) -> int:
        return self.header.prompt_length

    @property
    def layers(self) -> tuple[int, ...]:
        return self.layout.heads.layers

    @property
    def heads(self) -> tuple[int, ...]:
        return self.layout.heads.heads

    def q(self, layer: int) -> torch.Tensor:
        """[heads, length, d] in the model's dtype, after the rotary embedding."""
        return self._vectors(layer, [*range(len(self.heads))])

    def k(self, layer: int) -> torch.Tensor:
        """Like `q`. Each query head has the keys that it reads, so shared ones are repeated."""
        return self._vectors(layer, [len(self.heads) + key for key in self.layout.heads.key_index])

    def _vectors(self, layer: int, places: list[int]) -> torch.Tensor:
        if layer not in self.layers:
            watched = ", ".join(map(str, self.layers))
            raise UserError(f"layer {layer} was not watched: use one of {watched}")
        layout, index = self.layout, self.layers.index(layer)
        none = torch.empty(0, len(places), layout.heads.dim, dtype=layout.torch_dtype)
        parts = [layout.tensor(segment.rows)[:, index, places] for segment in self.segments]
        return torch.cat([part.transpose(0, 1) for part in (none, *parts)], 1)

    def __repr__(self) -> str:
        subject, size = self.header.subject, f"{len(self.token_ids)} rows of layers {self.layers}"
        return f"<RecordedSequence {subject.id!r}, choice {subject.choice}: {size}>"


def read_recording(path: str | os.PathLike[str]) -> Iterator[RecordedSequence]:
    """The sequences of a folder or an object store's URI, oldest first and one at a time.

    A file that is damaged or foreign is skipped with a warning. One of a newer format raises.
    """
    folder = Folder.at(path)
    return _read_all(folder, folder.files())


def _read_all(folder: Folder, paths: list[str]) -> Iterator[RecordedSequence]:
    for path in paths:
        try:
            yield read_sequence(folder.filesystem, path)
        except Unreadable as error:
            warnings.warn(f"skipped {path}: {error}", stacklevel=2)
        except UserError as error:
            raise UserError(f"{path}: {error}") from None


def read_sequence(filesystem: fs.FileSystem, path: str) -> RecordedSequence:
    try:
        with filesystem.open_input_file(path) as file:
            _check_kind(file)
            file.seek(0)
            return _parse(file.read_buffer())
    except UserError:
        raise
    except (OSError, ValueError, pa.ArrowException) as error:
        raise Unreadable(f"it is truncated, damaged or out of reach ({error})") from None


def _check_kind(file: pa.NativeFile) -> None:
    """Refuse a foreign or newer file by its first bytes, before all of it is read into memory."""
    if file.read(len(STREAM_START)) != STREAM_START:
        raise Unreadable("it is no file of a recording")
    file.seek(0)
    metadata = pa.ipc.open_stream(file).schema.metadata or {}
    if VERSION_KEY not in metadata:
        raise Unreadable("it is Arrow data, but no file of a recording")
    if (version := int(metadata[VERSION_KEY])) > VERSION:
        raise UserError(f"recording format {version} is newer than {VERSION}; upgrade Headwatch")


def _parse(data: pa.Buffer) -> RecordedSequence:
    if CHECKSUM.pack(crc32(data[: -CHECKSUM.size])) != data[-CHECKSUM.size :].to_pybytes():
        raise Unreadable("it is truncated or damaged (its checksum is wrong)")
    table = pa.ipc.open_stream(data).read_all()
    header = Header.model_validate_json(table.schema.metadata[HEADER_KEY], context=RECORDED)
    trailer = Trailer.model_validate_json(table[TRAILER.name][-1].as_py())
    layout, segments = Layout.from_schema(table.schema), decode(table)[:-1]
    return RecordedSequence(
        header, layout, segments, trailer.output_ids, trailer.report, trailer.marks
    )
