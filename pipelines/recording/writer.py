"""Adds files to a recording, within its cap. A file has a hidden name until it is complete."""

import os
import re
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryFile
from typing import Literal

import pyarrow as pa

from pipelines.errors import UserError
from pipelines.formats.snapshot import Layout, Segment
from pipelines.log import logger
from pipelines.recording.file import Encoder, Header, Trailer

Outcome = Literal["written", "unflagged", "cap", "disk", "behind"]
PARTIAL_NAME = re.compile(r"\.\d{8}T\d{12}-\w+-\d{4}\.draft")
SCAN_SECONDS = 2  # between measurements of the folder's size, or 20 times as long as one takes
ABANDONED_SECONDS = 3600  # a partial file that has not grown for this long was left by a crash
WARN_SECONDS = 600  # between two warnings of the same cause


class PartialFile:
    """One sequence's file. It is opened for each write, and so holds no descriptor."""

    def __init__(self, layout: Layout, header: Header) -> None:
        subject, self.layout, self.header = header.subject, layout, header
        began = datetime.fromtimestamp(subject.created, UTC)
        self.name = f"{began:%Y%m%dT%H%M%S%f}-{subject.request}-{subject.choice:04}"
        self.encoder: Encoder | None = None  # once the file is begun
        self.nbytes = 0
        self.dropped: Outcome | None = None


def check_folder(folder: Path) -> None:
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"cannot write in {folder}: {error.strerror}; change --record") from None


class RecordingWriter:
    """Not thread-safe. A file that meets the cap or a disk error is dropped; the others go on."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.folder = folder
        self.max_bytes = max_bytes
        self.nbytes = 0  # of all files in the folder, other replicas' too
        self.next_scan = 0.0
        self.next_warning: dict[Outcome, float] = {}

    def add(self, file: PartialFile, segment: Segment) -> None:
        if encoder := self._begin(file):
            self._append(file, encoder.segment(segment))

    def finish(self, file: PartialFile, trailer: Trailer) -> None:
        if encoder := self._begin(file):
            self._append(file, encoder.end(trailer), last=True)

    def remove(self, file: PartialFile) -> None:
        if file.encoder:
            with suppress(OSError):
                self._path(file).unlink()
                self.nbytes -= file.nbytes
        file.encoder, file.nbytes = None, 0

    def _path(self, file: PartialFile) -> Path:
        return self.folder / f".{file.name}.draft"

    def _begin(self, file: PartialFile) -> Encoder | None:
        if not (file.encoder or file.dropped):
            file.encoder = Encoder(file.layout, file.header)
            self._append(file, file.encoder.start())
        return None if file.dropped else file.encoder

    def _append(self, file: PartialFile, data: pa.Buffer | bytes, last: bool = False) -> None:
        path, create = self._path(file), 0 if file.nbytes else os.O_CREAT | os.O_EXCL
        try:
            self._scan()
            if self.nbytes + len(data) > self.max_bytes:
                return self._drop(file, "cap", "it has reached --record-bytes")
            with open(os.open(path, os.O_WRONLY | os.O_APPEND | create, 0o600), "wb") as stream:
                stream.write(data)
                if last:
                    stream.flush()
                    os.fsync(stream)
            if last:
                path.rename(self.folder / f"{file.name}.arrows")
        except OSError as error:
            return self._drop(file, "disk", error.strerror)
        file.nbytes += len(data)
        self.nbytes += len(data)

    def _drop(self, file: PartialFile, outcome: Outcome, cause: str | None) -> None:
        file.dropped = outcome
        self.remove(file)
        if (now := time.monotonic()) >= self.next_warning.get(outcome, 0):
            self.next_warning[outcome] = now + WARN_SECONDS
            logger.warning("The recording in %s takes no more: %s", self.folder, cause)

    def _scan(self) -> None:
        if (started := time.monotonic()) < self.next_scan:
            return
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        paths = (Path(parent, name) for parent, _, names in os.walk(self.folder) for name in names)
        self.nbytes = sum(map(self._size, paths))
        self.next_scan = started + max(SCAN_SECONDS, 20 * (time.monotonic() - started))

    def _size(self, path: Path) -> int:
        """The file's bytes. An abandoned partial file is deleted, and counts as 0."""
        with suppress(FileNotFoundError):
            status = path.lstat()
            ours = PARTIAL_NAME.fullmatch(path.name)
            if not ours or time.time() - status.st_mtime < ABANDONED_SECONDS:
                return status.st_size
            path.unlink()
        return 0
