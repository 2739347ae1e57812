"""Finds the files that a command line names, and reads them as text or says why it cannot."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from pipelines.errors import UserError
from serving.console import printable

STDIN = "-"
MAX_BYTES = 4_000_000  # every server takes so much text in one request


class File(NamedTuple):
    path: str
    text: str = ""
    problem: str | None = None  # why it is not read


def find_files(names: Iterable[str]) -> list[File]:
    """Each once, and not yet read. A folder's files come in the order of their names."""
    files: list[File] = []
    for name in names:
        if name != STDIN and not os.path.lexists(name):
            raise UserError(f"cannot find the file or folder '{printable(name)}'")
        files += _walk(name) if name != STDIN and os.path.isdir(name) else [File(name)]
    if not files:
        raise UserError("there is no file in the given folders")
    return [*dict.fromkeys(files)]


def _walk(top: str) -> list[File]:
    """Follows no link, as one in a stranger's folder could lead to a file of the user's."""
    files, folders = [], [top]
    while folders:
        try:
            for entry in os.scandir(folder := folders.pop()):
                if entry.is_symlink():
                    files.append(File(entry.path, problem="it is a link; name it to have it read"))
                elif entry.is_dir():
                    folders.append(entry.path)
                else:
                    problem = None if entry.is_file() else "it is not a regular file"
                    files.append(File(entry.path, problem=problem))
        except OSError as error:
            files.append(File(folder, problem=error.strerror))
    return sorted(files, key=lambda file: file.path.split(os.sep))


def read(file: File) -> File:
    if file.problem:
        return file
    try:
        with open(0 if file.path == STDIN else file.path, "rb", closefd=file.path != STDIN) as f:
            data = f.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            return file._replace(problem=f"it has over {MAX_BYTES:,} bytes; split it")
        text = data.decode("utf-8-sig")
    except OSError as error:
        return file._replace(problem=error.strerror)
    except UnicodeDecodeError:
        return file._replace(problem="it is binary, or text that is not in UTF-8")
    if "\0" in text:
        return file._replace(problem="it has a NUL byte, as binary files and UTF-16 do")
    return file._replace(text=text)
