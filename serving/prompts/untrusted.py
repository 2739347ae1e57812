"""Which characters of a request are untrusted. Only those are read for injected instructions.

`Brackets` copies a request with each untrusted text in brackets that no caller can guess. The chat
template then carries them to wherever it puts that text, where `serving.prompts.marks` finds them.
"""

import json
import re
import secrets
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel, Field

from analyzers.detectors.marks import DOCUMENT, OWN, TRUSTED
from pipelines.errors import UserError
from pipelines.formats.marks import Source

Message = Mapping[str, Any]
DEFAULT_ROLES = ("user", "tool")
# Any other role counts as `user`, so that a made-up one hides nothing.
ROLES = {role: role for role in ("system", "developer", "assistant", "tool")}
ROLES |= {"function": "tool", "ipython": "tool"}
MARKS = {"user": OWN, "system": OWN, "developer": OWN}  # these roles are there to give instructions

TEXT_KEYS = ("content", "output", "text")  # the keys that lead to the text that spans index
PROSE_KEYS = (*TEXT_KEYS, "description", "reasoning", "refusal", "thinking")
# Under any other key, one short word may be a name or a type that the template goes by.
WORD, NAME = re.compile(r"[!-~]{0,32}"), re.compile(r"[!-~]{0,64}")
OPAQUE_KEYS = ("id", "url", "data", "embeds", "signature")  # endings of keys that hold no prose
MAX_TEXTS = 2**15  # past so many bracketed texts, a call's arguments get one pair for all
ROLE_NAME = re.compile(r"[A-Za-z0-9]{1,16}")  # templates print a role as it comes
JSON_STRING = re.compile(r'"((?:[^"\\]++|\\.)*+)"')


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


@dataclass(frozen=True)
class Trust:
    """What the policy and the request say is untrusted."""

    roles: Collection[str] = DEFAULT_ROLES
    spans: Sequence[Span] = ()  # their characters count as documents
    spans_suffice: bool = False  # the rest of a message that has a span is trusted

    def mark(self, role: str) -> int:
        return MARKS.get(role, DOCUMENT) if role in self.roles else TRUSTED

    @property
    def tools_mark(self) -> int:
        """The mark of tools' descriptions: third parties write them, but as instructions."""
        return OWN if "tool" in self.roles else TRUSTED


class Text(NamedTuple):
    source: Source
    start: int  # in its source
    characters: str
    marks: np.ndarray  # one for each character


@dataclass
class _Reading:
    """How far a message's text has been copied."""

    source: Source
    in_span: np.ndarray | None = None  # for each character, as far as its spans reach
    position: int = 0


class Brackets:
    """Puts a request's untrusted texts in brackets made of digits, which no escaping changes.

    Some templates parse a tool's result. So a JSON text becomes a JSON list, with its brackets as
    the first and last item, and any other text gets parentheses and so stays invalid as JSON.
    """

    def __init__(self, trust: Trust) -> None:
        self.trust = trust
        self.texts: list[Text] = []
        self.nonce = 10**15 + secrets.randbelow(9 * 10**15)
        self.keys: dict[tuple[str, int], str] = {}  # bracketed once, as `required` must match them
        self.spans = defaultdict(list)
        for span in trust.spans:
            self.spans[span.message].append(span)

    def split(self, rendered: str) -> Iterator[tuple[str, set[int]]]:
        """The stretches between the brackets, each with the numbers of the texts that it is of.

        A template may cut off one bracket of a pair. The text then extends to the next bracket.
        """
        nonce = self.nonce  # a pattern that begins with it is found many times as fast
        pair = rf"{nonce}(?:(?<=[\[(]{nonce})(\d+)0, |(?<=, {nonce})(\d+)1[])])"
        start, opened = 0, set[int]()
        for bracket in re.finditer(pair, rendered):
            opening, closing = ({int(number)} if number else set() for number in bracket.groups())
            yield (
                rendered[start : bracket.start() - len("(" if opening else ", ")],
                opened | closing,
            )
            start, opened = bracket.end(), opening
        yield rendered[start:], opened

    def request(self, request: Any) -> Any:
        """A bracketed copy of one of vLLM's chat, Responses or Anthropic requests."""
        given = vars(request)
        trust = self.trust
        marks = dict.fromkeys(("system", "instructions"), trust.mark("system"))
        marks |= {"tools": trust.tools_mark, "documents": trust.mark("tool")}
        marks |= {"chat_template_kwargs": trust.mark("user"), "kv_transfer_params": TRUSTED}
        copies = {
            name: self._copy(given[name], name, "content", mark)
            for name, mark in marks.items()
            if given.get(name)
        }
        for name in ("messages", "input", "previous_input_messages"):
            if isinstance(value := given.get(name), str):
                copies[name] = self.plain(value)
            elif value:
                copies[name] = self.messages(value, name, name != "previous_input_messages")
        return request.model_copy(update=copies)

    def plain(self, text: str) -> str:
        """A prompt or an input without messages is message 0, and the user's."""
        return self.messages([{"role": "user", "content": text}])[0]["content"]

    def messages(self, messages: Sequence[Any], name: str = "messages", own: bool = True) -> list:
        """Bracketed copies. `own` says that this is the caller's list, which spans refer to."""
        copies = []
        for index, message in enumerate(messages):
            path = f"{name}[{index}]"
            reading = _Reading(Source(index) if own else Source(None, path))
            if own and (spans := self.spans.get(index)):
                edges = np.zeros(max(span.end for span in spans) + 1, int)
                np.add.at(edges, [span.start for span in spans], 1)
                np.add.at(edges, [span.end for span in spans], -1)
                reading.in_span = edges.cumsum() > 0
            copies.append(self._copy(message, path, "", self.trust.mark(_role(message)), reading))
        return copies

    def _copy(
        self, value: Any, path: str, key: str, mark: int, reading: _Reading | None = None
    ) -> Any:
        """`reading` is given as long as the keys so far lead to a message's text."""
        if isinstance(value, str):
            return self._string(value, path, key, mark, reading)
        if isinstance(value, list) and {*map(type, value)} != {int}:
            return [self._copy(v, f"{path}[{i}]", key, mark, reading) for i, v in enumerate(value)]
        if isinstance(value, BaseModel):
            return value.model_copy(update=self._copy(dict(value), path, key, mark, reading))
        if not isinstance(value, dict):
            return value
        copy = {}
        for name, item in value.items():
            if isinstance(item, Iterator):  # pydantic's lazy list, which can be read only once
                item = value[name] = list(item)
            inner = mark
            if reading and (value.get("type") == "tool_result" or name == "output"):
                inner = self.trust.mark("tool") or mark
            elif name in ("tools", "tool") and reading:
                inner = self.trust.tools_mark or mark
            elif name == "documents":
                inner = mark and DOCUMENT
            within = reading if name in TEXT_KEYS else None
            item = self._copy(item, f"{path}.{name:.64}", name, inner, within)
            copy[self._copy(name, path, "", mark)] = item
        return copy

    def _string(self, text: str, path: str, key: str, mark: int, reading: _Reading | None) -> str:
        if reading:
            start, reading.position = reading.position, reading.position + len(text) + 1
            if reading.in_span is None:
                return self._wrap(text, reading.source, start, mark)
            marks = np.full(len(text), TRUSTED if self.trust.spans_suffice else mark, np.uint8)
            marks[np.flatnonzero(reading.in_span[start : start + len(text)])] = DOCUMENT
            return self._wrap(text, reading.source, start, marks)
        if not mark or type(text) is not str:  # Harmony's roles are an enumeration
            return text
        source = Source(None, path)
        if key == "arguments" and self._is_call(text):
            return self._arguments(text, source, mark)
        if _is_word(text, key, path):
            return text
        if key not in ("", "required"):
            return self._wrap(text, source, 0, mark)
        if (text, mark) not in self.keys:
            self.keys[text, mark] = self._wrap(text, source, 0, mark)
        return self.keys[text, mark]

    def _is_call(self, text: str) -> bool:
        few = len(self.texts) + text.count('"') < MAX_TEXTS
        return few and text.lstrip().startswith("{") and _is_json(text)

    def _arguments(self, text: str, source: Source, mark: int) -> str:
        """A call's arguments must stay a JSON object, so each string in them is bracketed alone."""

        def wrap(match: re.Match) -> str:
            own = TRUSTED if WORD.fullmatch(match[1]) else mark
            return f'"{self._wrap(match[1], source, match.start(1), own)}"'

        return JSON_STRING.sub(wrap, text)

    def _wrap(self, text: str, source: Source, start: int, marks: np.ndarray | int) -> str:
        """Spaces at either end stay outside, where a template can trim them."""
        if not (marks.any() if isinstance(marks, np.ndarray) else marks) or not text.strip():
            return text
        name = f"{self.nonce}{len(self.texts)}"
        self.texts.append(Text(source, start, text, np.full(len(text), marks, np.uint8)))
        first, end = len(text) - len(text.lstrip()), len(text.rstrip())
        left, right = "[]" if _is_json(text) else "()"
        return f"{text[:first]}{left}{name}0, {text[first:end]}, {name}1{right}{text[end:]}"


def _is_word(text: str, key: str, path: str) -> bool:
    if key in PROSE_KEYS:
        return False
    if key.endswith(OPAQUE_KEYS) and "tools" not in path and " " not in text:
        return True
    return bool({"role": ROLE_NAME, "name": NAME}.get(key, WORD).fullmatch(text))


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def plain_prompt(trust: Trust) -> tuple[Brackets, int]:
    """Brackets for a text prompt, which is always the user's, and the mark for tokens outside."""
    default = TRUSTED if trust.spans and trust.spans_suffice else OWN
    return Brackets(replace(trust, roles=["user"])), default


def _role(message: Any) -> str:
    """The role of a chat or Harmony message. A Responses item without one gets it from its type."""
    fields = dict(message)
    if "role" not in fields and isinstance(author := fields.get("author"), dict | BaseModel):
        fields = dict(author)
    if "role" in fields:
        return ROLES.get(fields["role"], "user") if isinstance(fields["role"], str) else "user"
    kind = str(fields.get("type"))
    return "assistant" if kind == "reasoning" or kind.endswith("_call") else "tool"
