"""Adds files to a recording, within its cap. A file is a hidden draft until it is whole."""

import os
import re
import time
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryFile
from typing import Literal

import numpy as np
import pyarrow as pa

from pipelines.errors import UserError
from pipelines.formats.snapshot import Layout, Segment
from pipelines.log import logger
from pipelines.recording.file import Encoder, Header, Trailer

Outcome = Literal["written", "unflagged", "cap", "disk", "behind"]
PARTIAL_NAME = re.compile(r"\.\d{8}T\d{12}-\w+-\d{4}\.draft")
SCAN_SECONDS = 2  # between looks at the folder, or twenty times as long as one takes
ABANDONED_SECONDS = 3600  # a draft that has not grown for so long was left by a crash
WARN_SECONDS = 600


class PartialFile:
    """One sequence's file. It is opened for each write, and so holds no descriptor."""

    def __init__(self, layout: Layout, header: Header) -> None:
        subject, self.layout, self.header = header.subject, layout, header
        began = datetime.fromtimestamp(subject.created, UTC)
        self.name = f"{began:%Y%m%dT%H%M%S%f}-{subject.request}-{subject.choice:04}"
        self.encoder: Encoder | None = None  # once the file is begun
        self.length = self.nbytes = 0
        self.dropped: Outcome | None = None


def check_folder(folder: Path) -> None:
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"cannot write in {folder}: {error.strerror}; change --record") from None


class RecordingWriter:
    """For one thread. A draft that meets the cap or an error of the disk is dropped, alone."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.folder = folder
        self.max_bytes = max_bytes
        self.nbytes = 0  # of all files in the folder, other replicas' too
        self.next_scan = 0.0
        self.next_warning: dict[Outcome, float] = {}

    def add(self, partial_file: PartialFile, segment: Segment) -> None:
        known, tokens = partial_file.length - segment.start, np.asarray(segment.token_ids)
        if known < len(tokens) and (encoder := self._begin(partial_file)):  # a replay repeats rows
            new = replace(
                segment,
                start=partial_file.length,
                rows=segment.rows and segment.rows.slice(known * partial_file.layout.row_bytes),
                token_ids=tokens[known:],
                untrusted=None if segment.untrusted is None else segment.untrusted[known:],
            )
            partial_file.length = segment.start + len(tokens)
            self._append(partial_file, encoder.segment(new))

    def finish(self, partial_file: PartialFile, trailer: Trailer) -> None:
        if encoder := self._begin(partial_file):
            self._append(partial_file, encoder.end(trailer), last=True)

    def remove(self, partial_file: PartialFile) -> None:
        if partial_file.encoder:
            with suppress(OSError):
                self._path(partial_file).unlink()
                self.nbytes -= partial_file.nbytes
        partial_file.encoder, partial_file.nbytes = None, 0

    def _path(self, partial_file: PartialFile) -> Path:
        return self.folder / f".{partial_file.name}.draft"

    def _begin(self, partial_file: PartialFile) -> Encoder | None:
        if not (partial_file.encoder or partial_file.dropped):
            partial_file.encoder = Encoder(partial_file.layout, partial_file.header)
            self._append(partial_file, partial_file.encoder.start())
        return None if partial_file.dropped else partial_file.encoder

    def _append(
        self, partial_file: PartialFile, data: pa.Buffer | bytes, last: bool = False
    ) -> None:
        path, create = (
            self._path(partial_file),
            0 if partial_file.nbytes else os.O_CREAT | os.O_EXCL,
        )
        try:
            self._scan()
            if self.nbytes + len(data) > self.max_bytes:
                return self._drop(partial_file, "cap", "it has reached --record-bytes")
            with open(os.open(path, os.O_WRONLY | os.O_APPEND | create, 0o600), "wb") as file:
                file.write(data)
                if last:
                    file.flush()
                    os.fsync(file)
            if last:
                path.rename(self.folder / f"{partial_file.name}.arrows")
        except OSError as error:
            return self._drop(partial_file, "disk", error.strerror)
        partial_file.nbytes += len(data)
        self.nbytes += len(data)

    def _drop(self, partial_file: PartialFile, outcome: Outcome, cause: str | None) -> None:
        partial_file.dropped = outcome
        self.remove(partial_file)
        if (now := time.monotonic()) >= self.next_warning.get(outcome, 0):
            self.next_warning[outcome] = now + WARN_SECONDS
            logger.warning("The recording in %s takes no more: %s", self.folder, cause)

    def _scan(self) -> None:
        if (started := time.monotonic()) < self.next_scan:
            return
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        self.nbytes = sum(
            self._size(Path(at, n)) for at, _, names in os.walk(self.folder) for n in names
        )
        self.next_scan = started + max(SCAN_SECONDS, 20 * (time.monotonic() - started))

    def _size(self, path: Path) -> int:
        with suppress(FileNotFoundError):
            status = path.lstat()
            ours = PARTIAL_NAME.fullmatch(path.name)
            if not ours or time.time() - status.st_mtime < ABANDONED_SECONDS:
                return status.st_size
            path.unlink()
        return 0
