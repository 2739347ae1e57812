"""A folder on this machine or in an object store, by Arrow's file systems."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
from pyarrow import fs

from pipelines.errors import UserError


@dataclass(frozen=True)
class Folder:
    filesystem: fs.FileSystem
    path: str  # without a URI's credentials, and so fit for messages

    @classmethod
    def at(cls, location: str | os.PathLike[str]) -> "Folder":
        if "://" not in (text := os.fspath(location)):
            return cls(fs.LocalFileSystem(), str(Path(text).expanduser().resolve()))
        try:
            filesystem, path = fs.FileSystem.from_uri(text)
        except (OSError, pa.ArrowException) as error:
            cause = str(error).replace(text, text.partition("://")[0] + "://...")
            raise UserError(
                f"{cause}; give a folder, or a URI such as s3://bucket/folder"
            ) from None
        return cls(filesystem, path.rstrip("/"))

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """A temporary local folder. If the block succeeds, its files replace those in this one."""
        if local := self.filesystem.type_name == "local":
            self.filesystem.create_dir(self.path)
        else:  # a store that refuses writes should say so before the work is done
            with self.filesystem.open_output_stream(f"{self.path}/.headwatch") as probe:
                probe.write(b"\n")
        with TemporaryDirectory(prefix=".headwatch-", dir=self.path if local else None) as name:
            yield Path(name)
            for file in Path(name).iterdir():
                target = f"{self.path}/{file.name}"
                if local:
                    file.replace(target)
                else:
                    fs.copy_files(file, target, destination_filesystem=self.filesystem)

    def files(self, without: str | None = None) -> list[str]:
        """All files at any depth, sorted by name, except hidden ones and the subfolder `without`.

        A subfolder that cannot be listed is returned as a file, so the reader reports and skips it.
        """
        try:
            if self.filesystem.get_file_info(self.path).is_file:
                return [self.path]
            return sorted(self._walk(self.path, without), key=os.path.basename)
        except FileNotFoundError:
            raise UserError(f"there is no {self.path}: give the folder of --record") from None
        except OSError as error:
            raise UserError(f"cannot list {self.path}: {error}") from None

    def _walk(self, folder: str, without: str | None) -> Iterator[str]:
        for info in self.filesystem.get_file_info(fs.FileSelector(folder)):
            try:
                if info.base_name.startswith((".", "lost+found")) or info.path == without:
                    continue
                if info.type == fs.FileType.Directory:
                    yield from self._walk(info.path, without)
                else:
                    yield info.path
            except UnicodeDecodeError as error:
                yield f"{folder}/{error.object.decode(errors='backslashreplace')}"
            except OSError:
                yield info.path
