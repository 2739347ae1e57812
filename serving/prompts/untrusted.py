"""Which characters of a request are untrusted. Only those are read for injected instructions."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel, Field

from analyzers.detectors.marks import DOCUMENT, OWN, TRUSTED
from pipelines.errors import UserError
from pipelines.formats.marks import Source
from pipelines.policy.report import Cut
from serving.prompts.cuts import Edited

Message = Mapping[str, Any]
DEFAULT_ROLES = ("user", "tool")
# Any other role counts as `user`, so that a made-up one hides nothing.
ROLES = {role: role for role in ("system", "developer", "assistant", "tool")}
ROLES |= {"function": "tool", "ipython": "tool"}
MARKS = {"user": OWN, "system": OWN, "developer": OWN}  # these roles are there to give instructions
TEXT_KEYS = ("content", "output", "text")  # the keys that lead to the text that spans index


class Span(BaseModel, frozen=True, extra="forbid", strict=True):
    """Characters of one message. Several text parts count as joined by a line break."""

    message: int = Field(ge=0)
    start: int = Field(ge=0)
    end: int = Field(ge=0)


def check_spans(spans: Sequence[Span], messages: Sequence[Message]) -> None:
    lengths = [len("\n".join(_texts(message))) for message in messages]
    for span in spans:
        if span.message >= len(messages):
            raise UserError(f"there is no message {span.message}: they are counted from 0")
        if not span.start <= span.end <= lengths[span.message]:
            raise UserError(
                f"characters {span.start} to {span.end} are not in message {span.message}, "
                f"which has {lengths[span.message]}"
            )


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = [value[key] for key in value if key in TEXT_KEYS]
    if isinstance(value, str):
        yield value
    for part in value if isinstance(value, list) else ():
        yield from _texts(part)


def untrusted_parts(value: Any, path: str) -> Iterator[str]:
    """The paths of the parts with `"untrusted": true`. vLLM drops that key as it parses them."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from untrusted_parts(item, f"{path}[{index}]")
        if len(value) == 1 and isinstance(value[0], dict) and value[0].get("untrusted"):
            yield path  # a route may turn a lone part into a plain string
    elif isinstance(value, dict):
        if not isinstance(marked := value.get("untrusted"), bool | None):
            raise UserError(f"{path}.untrusted must be true or false")
        if marked:
            yield path
        for key in TEXT_KEYS:
            if isinstance(value.get(key), list):
                yield from untrusted_parts(value[key], f"{path}.{key}")


class Text(NamedTuple):
    """One untrusted string of a request."""

    source: Source
    start: int  # in its source
    characters: str
    marks: np.ndarray  # one for each character
    edited: Edited | None = None  # if passages were cut out of it

    @property
    def end(self) -> int:
        return self.start + len(self.characters)

    def excerpt(self, start: int, end: int) -> "Text":
        within = slice(start, end)
        return Text(self.source, self.start + start, self.characters[within], self.marks[within])


@dataclass(frozen=True)
class Trust:
    """What the policy and the request say is untrusted, and what is to be cut out of that."""

    roles: Collection[str] = DEFAULT_ROLES
    spans: Sequence[Span] = ()  # their characters count as documents
    spans_suffice: bool = False  # the rest of a message that has a span is trusted
    parts: Collection[str] = ()  # the paths of parts that count as documents
    # For a stored Response's texts that had spans or such parts: which characters were in them.
    stored: Mapping[str, np.ndarray] = field(default_factory=dict)
    continued: bool = False  # the messages are vLLM's own list, in the middle of an answer
    excerpt: Text | None = None  # in a scan: the one message ends with this, and the rest is ours
    cuts: Sequence[Cut] = ()

    def mark(self, role: str) -> int:
        return MARKS.get(role, DOCUMENT) if role in self.roles else TRUSTED

    @property
    def tools_mark(self) -> int:
        """The mark of tools' descriptions: third parties write them, but as instructions."""
        return OWN if "tool" in self.roles else TRUSTED
