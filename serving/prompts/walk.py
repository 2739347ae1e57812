"""Copies a request, notes each of its untrusted texts on the way, and cuts passages out of them."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import BaseModel

from analyzers.detectors.marks import DOCUMENT, TRUSTED
from pipelines.formats.marks import Passage, Source
from serving.prompts.cuts import JSON_STRING, Edited, is_json, plan_edits, plan_edits_in_string
from serving.prompts.untrusted import ROLES, TEXT_KEYS, Span, Text, Trust

PROSE_KEYS = (*TEXT_KEYS, "description", "reasoning", "refusal", "thinking")
# Under any other key, one short word may be a name or a type that the template goes by.
WORD, NAME = re.compile(r"[!-~]{0,32}"), re.compile(r"[!-~]{0,64}")
OPAQUE_KEYS = ("id", "url", "data", "embeds", "signature")  # endings of keys that hold no prose
MAX_TEXTS = 2**15  # past so many texts, a call's arguments count as one
ROLE_NAME = re.compile(r"[A-Za-z0-9]{1,16}")  # templates print a role as it comes


@dataclass
class _Reading:
    """How far a message's text has been copied."""

    source: Source
    in_span: np.ndarray | None = None  # for each character, as far as its spans reach
    position: int = 0


class Walk:
    def __init__(self, trust: Trust) -> None:
        self.trust = trust
        self.texts: list[Text] = []  # after their cuts
        self.removed: dict[Passage, str] = {}
        self.stored = dict(trust.stored)  # with this request's texts, for the Response's next turn
        self.keys: dict[tuple[str, int], str] = {}  # written once, as `required` must match them
        self.in_part = False  # whether the walk is within one of `trust.parts`
        self.spans, cuts = defaultdict(list), defaultdict(list)
        for span in trust.spans:
            self.spans[span.message].append(span)
        for cut in trust.cuts:
            cuts[cut.passage.source].append(cut.passage)
        self.first = trust.excerpt.start if trust.excerpt else 0  # where the next masks begin
        self.cuts = {source: _covered(own, self.first) for source, own in cuts.items()}
        self.cut_whole = {cut.passage.source for cut in trust.cuts if cut.whole}

    def write(self, number: int, text: Text) -> str:
        """What the copy has in place of `self.texts[number]`."""
        return text.characters

    def fields(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Copies of the fields with text, of a chat, Responses or Anthropic request."""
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
                own = name != "previous_input_messages" and not trust.continued
                copies[name] = self.messages(value, name, own)
        return copies

    def plain(self, text: str) -> str:
        """A prompt or an input without messages is message 0, and the user's."""
        return self.messages([{"role": "user", "content": text}])[0]["content"]

    def messages(self, messages: Sequence[Any], name: str = "messages", own: bool = True) -> list:
        """`own` says that this is the caller's list, which spans refer to."""
        if excerpt := self.trust.excerpt:
            lead = messages[0]["content"].removesuffix(excerpt.characters)
            return [messages[0] | {"content": lead + self._take(excerpt)}]
        copies = []
        for index, message in enumerate(messages):
            path = f"{name}[{index}]"
            reading = _Reading(Source(index) if own else Source(None, path))
            if own and (spans := self.spans.get(index)):
                reading.in_span = _covered(spans)
            copies.append(self._copy(message, path, "", self.trust.mark(_role(message)), reading))
        return copies

    def _copy(
        self, value: Any, path: str, key: str, mark: int, reading: _Reading | None = None
    ) -> Any:
        """`reading` is given as long as the keys so far lead to a message's text."""
        if path in self.trust.parts and not self.in_part:
            self.in_part = True
            copy = self._copy(value, path, key, mark, reading)
            self.in_part = False
            return copy
        if isinstance(value, str):
            return self._string(value, path, key, DOCUMENT if self.in_part else mark, reading)
        if isinstance(value, list) and {*map(type, value)} != {int}:
            return [self._copy(v, f"{path}[{i}]", key, mark, reading) for i, v in enumerate(value)]
        if isinstance(value, BaseModel):
            return value.model_copy(update=self._copy(dict(value), path, key, mark, reading))
        if not isinstance(value, dict):
            return value
        copy = {}
        for index, (name, item) in enumerate(value.items()):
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
            copy[self._copy(name, f"{path}.keys[{index}]", "", mark)] = item
        return copy

    def _string(self, text: str, path: str, key: str, mark: int, reading: _Reading | None) -> str:
        if reading:
            return self._message_text(text, mark, reading)
        if not mark or type(text) is not str:  # Harmony's roles are an enumeration
            return text
        source = Source(None, path)
        if key == "arguments" and self._is_call(text):
            return self._arguments(text, source, mark)
        if _is_word(text, key, path):
            return text
        if key not in ("", "required"):
            return self._take(_uniform(source, 0, text, mark))
        if (text, mark) not in self.keys:
            self.keys[text, mark] = self._take(_uniform(source, 0, text, mark))
        return self.keys[text, mark]

    def _message_text(self, text: str, mark: int, reading: _Reading) -> str:
        start, reading.position = reading.position, reading.position + len(text) + 1
        if self.in_part:
            documents = np.ones(len(text), bool)
        elif reading.in_span is not None:
            documents = reading.in_span[start : start + len(text)]
        elif reading.source.message is None and mark != DOCUMENT and text in self.trust.stored:
            documents = self.trust.stored[text]
        else:
            return self._take(_uniform(reading.source, start, text, mark)) if mark else text
        marked = _uniform(
            reading.source, start, text, TRUSTED if self.trust.spans_suffice else mark
        )
        marked.marks[np.flatnonzero(documents)] = DOCUMENT
        count, copy = len(self.texts), self._take(marked)
        taken = self.texts[-1] if len(self.texts) > count else marked
        self.stored[taken.characters] = taken.marks == DOCUMENT
        return copy

    def _is_call(self, text: str) -> bool:
        few = len(self.texts) + text.count('"') < MAX_TEXTS
        return few and text.lstrip().startswith("{") and is_json(text)

    def _arguments(self, text: str, source: Source, mark: int) -> str:
        """A call's arguments must stay a JSON object, so each string in them is a text alone."""

        def take(string: re.Match) -> str:
            own = TRUSTED if WORD.fullmatch(string[1]) else mark
            return f'"{self._take(_uniform(source, string.start(1), string[1], own), True)}"'

        return JSON_STRING.sub(take, text)

    def _take(self, text: Text, in_string: bool = False) -> str:
        if not (text.marks.any() and text.characters.strip()):
            return text.characters
        self.texts.append(self._cut(text, in_string) if text.source in self.cuts else text)
        return self.write(len(self.texts) - 1, self.texts[-1])

    def _cut(self, text: Text, in_string: bool) -> Text:
        source, first, characters, marks, _ = text
        chosen = self.cuts[source][first - self.first :][: len(characters)]
        chosen, whole = np.pad(chosen, (0, len(characters) - len(chosen))), source in self.cut_whole
        cuttable = marks > 0 if source.describes_tool else marks == DOCUMENT
        if in_string:
            edits = plan_edits_in_string(characters, cuttable & (chosen | whole))
        else:
            edits = plan_edits(characters, chosen, cuttable, whole)
        for start, end, _ in edits:
            self.removed[Passage(source, first + start, first + end)] = characters[start:end]
        edited = Edited.of(characters, edits)
        return Text(source, first, edited.text, edited.carry(marks), edited)


def _covered(ranges: Sequence[Span | Passage], first: int = 0) -> np.ndarray:
    """For each character from `first` to the last range's end, whether any range has it."""
    bounds = np.array([(each.start, each.end) for each in ranges])
    starts, ends = (bounds[bounds[:, 0] < bounds[:, 1]] - first).clip(0).T
    edges = np.zeros(ends.max(initial=0) + 1, int)
    np.add.at(edges, starts, 1)
    np.add.at(edges, ends, -1)
    return edges.cumsum() > 0


def _uniform(source: Source, start: int, characters: str, mark: int) -> Text:
    return Text(source, start, characters, np.full(len(characters), mark, np.uint8))


def _is_word(text: str, key: str, path: str) -> bool:
    if key in PROSE_KEYS:
        return False
    if key.endswith(OPAQUE_KEYS) and "tools" not in path and " " not in text:
        return True
    return bool({"role": ROLE_NAME, "name": NAME}.get(key, WORD).fullmatch(text))


def _role(message: Any) -> str:
    """The role of a chat or Harmony message. A Responses item without one gets it from its type."""
    fields = dict(message)
    if "role" not in fields and isinstance(author := fields.get("author"), dict | BaseModel):
        fields = dict(author)
    if "role" in fields:
        return ROLES.get(fields["role"], "user") if isinstance(fields["role"], str) else "user"
    kind = str(fields.get("type"))
    return "assistant" if kind == "reasoning" or kind.endswith("_call") else "tool"
