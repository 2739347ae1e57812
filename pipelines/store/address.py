"""Where a store is. It imports nothing heavy, as the command line reads `--store` with it."""

import os
import re
from pathlib import Path
from typing import NamedTuple

NONE, SQLITE, POSTGRESQL = "none", "sqlite:///", "postgresql://"
PART = r"(?:[^@%\s]|%(?!00)[0-9a-f]{2})"  # a character of a URL
PASSWORD = re.compile(r"(?<=//)([^:@/]*):[^@/]*(?=@)|(?<=[?&])(?:ssl)?password=[^&]*&?")


class StoreSettings(NamedTuple):
    url: str
    days: float = 30
    max_bytes: int = 10 << 30
    private: bool = False  # no text is stored, and `user` only as a hash


def parse_url(given: str) -> str:
    """With the usual scheme, and an absolute path. No error shows any of it: it has a password."""
    text = given.strip()
    if text.lower() == NONE:
        return NONE
    if match := re.fullmatch(r"(?i)sqlite:///(.+)", text):
        if match[1] == ":memory:":
            raise ValueError("a store outlives the server; to store nothing, use none")
        return SQLITE + os.path.abspath(os.path.expanduser(match[1]))
    if match := re.fullmatch(r"(?i)postgres(?:ql)?(?:\+psycopg2?)?://(.*)", text):
        if not re.fullmatch(rf"(?i)(?:(?:(?!/){PART})*@)?{PART}*", match[1]):
            raise ValueError("write @, /, % and a space in a password as %40, %2F, %25 and %20")
        return POSTGRESQL + match[1]
    raise ValueError("use sqlite:///PATH, postgresql://USER:PASSWORD@HOST/DATABASE or none")


def file_of(url: str) -> Path | None:
    return Path(url.removeprefix(SQLITE)) if url.startswith(SQLITE) else None


def without_password(url: str) -> str:
    return url if file_of(url) else PASSWORD.sub(r"\1", url).rstrip("?&")
