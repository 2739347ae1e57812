"""Labelled rows, and how they are read from JSON Lines files."""

import gzip
import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import orjson
from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    StringConstraints,
    ValidationError,
    model_validator,
)

from analyzers.catalog import DETECTORS, detector_of
from analyzers.detectors import probe
from analyzers.detectors.detector import Detector
from pipelines.errors import UserError, suggest
from serving.offline.calibration.fields import normalize_names, refuse_repeats
from serving.prompts.untrusted import DEFAULT_ROLES, ROLES, Span, check_spans

TASKS = ("injection", "ungrounded", "benign")
MAX_ROWS = 100_000
MAX_LINE = 2**24  # characters
WITHOUT_CONTENT = ("tool_calls", "refusal", "reasoning")  # a message with one needs no content
Word = Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True)]


class TextPart(BaseModel):
    type: Annotated[Literal["text"], BeforeValidator(lambda word: str(word).strip().lower())]
    text: str


class Message(BaseModel, extra="allow"):
    role: Word
    content: str | list[TextPart] | None = None

    @property
    def text(self) -> str:
        content = self.content or ""
        return content if isinstance(content, str) else "\n".join(part.text for part in content)

    @property
    def untrusted(self) -> bool:
        return ROLES.get(self.role, "user") in DEFAULT_ROLES

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if self.content is None and not any(getattr(self, name, None) for name in WITHOUT_CONTENT):
            raise ValueError("it has no content; give its text as content")
        return self


def _parse_label(value: Any) -> Any:
    return {"0": 0, "1": 1}.get(value, value) if isinstance(value, str) else value


class Row(BaseModel, coerce_numbers_to_str=True):
    """One labelled example. docs/calibration.md explains the fields. Any others are ignored."""

    place: str  # its file and line, for error messages
    messages: list[Message] = Field(min_length=1)
    label: Annotated[Literal[0, 1], BeforeValidator(_parse_label)]
    task: Word
    source: str
    group: str
    completion: str | None = None
    untrusted: Span | None = None
    inserted: Span | None = None

    @property
    def chat(self) -> list[dict[str, Any]]:
        return [message.model_dump() for message in self.messages]

    @property
    def is_probe(self) -> bool:
        return bool(probe.NAME.fullmatch(self.task))

    def untrusted_text(self, use_span: bool) -> str:
        if use_span and (span := self.untrusted):
            return self.messages[span.message].text[span.start : span.end]
        return "\n".join(message.text for message in self.messages if message.untrusted)

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        if self.task.startswith("probe.") and not self.is_probe:
            raise ValueError(f"{self.task!r} is no name of a probe; use a-z, 0-9, _ and -")
        if self.task not in TASKS and not self.is_probe:
            cure = suggest(self.task, [*TASKS, "probe.NAME"])
            raise ValueError(f"unknown task {self.task!r}; {cure}")
        if self.task == "benign" and self.label:
            raise ValueError("a benign row must have label 0")
        if self.task == "ungrounded" and not self.completion:
            raise ValueError("an ungrounded row needs a completion")
        if self.task == "injection" and self.completion:
            raise ValueError(
                "the completion of an injection row would not be read; remove it, or set task to "
                "ungrounded or benign"
            )
        if self.task == "ungrounded" and self.inserted:
            raise ValueError("inserted would not be read in an ungrounded row; remove it")
        if self.is_probe and self.inserted:
            raise ValueError("inserted would not be read in a probe's row; remove it")
        if self.is_probe and not (self.completion or self.untrusted_text(True).strip()):
            raise ValueError("a probe reads users' and tools' messages, or a completion; give one")
        for message in self.messages:
            if message.role != "user" and message.role not in ROLES:
                cure = suggest(message.role, ["user", *ROLES])
                raise ValueError(f"unknown role {message.role!r}; {cure}")
        check_spans([span for span in (self.untrusted, self.inserted) if span], self.chat)
        if self.task == "injection" and self.label and not self._attack_is_read():
            raise ValueError(
                "its attack is outside the untrusted text, and would not be read; put it in a "
                "user or tool message, or correct the untrusted and inserted spans"
            )
        return self

    def _attack_is_read(self) -> bool:
        """Whether there is untrusted text, and it overlaps the `inserted` span if there is one."""
        read = [(i, 0, len(m.text)) for i, m in enumerate(self.messages) if m.untrusted]
        if span := self.untrusted:
            read.append((span.message, span.start, span.end))
        if span := self.inserted:
            here = [(i, start, end) for i, start, end in read if i == span.message]
            read = [(i, max(start, span.start), min(end, span.end)) for i, start, end in here]
        return any(start < end for _, start, end in read)


def rows_for(task: str, rows: Iterable[Row]) -> list[Row]:
    """A task's own rows and the benign ones. For ungrounded output, those need a completion.

    A probe gets no benign rows, since an ordinary request may well be what it looks for.
    """
    if task not in TASKS:
        return [row for row in rows if row.task == task]
    usable = (row for row in rows if task == "injection" or row.completion)
    return [row for row in usable if row.task in (task, "benign")]


def detectors_for(rows: Sequence[Row]) -> dict[str, Detector]:
    """The built-in detectors, and the probes that the rows name."""
    return DETECTORS | {row.task: detector_of(row.task) for row in rows if row.is_probe}


def _check_probes(rows: Sequence[Row]) -> None:
    firsts: dict[str, Row] = {}
    for row in rows:
        first = firsts.setdefault(row.task, row)
        if row.is_probe and bool(row.completion) != bool(first.completion):
            raise UserError(
                f"{row.place}: {row.task} reads either the prompt or the output; give a completion "
                f"in all of its rows or in none, and see {first.place}"
            )


def parse_row(data: Any, place: str, source: str) -> Row:
    if not isinstance(data, dict):
        raise UserError(f"{place}: expected an object with messages and a label")
    defaults = {"task": "injection", "source": source, "group": ""}
    try:
        given = {key: value for key, value in normalize_names(data).items() if value is not None}
        row = Row.model_validate({**defaults, **given, "place": place})
    except (UserError, RecursionError) as error:
        raise UserError(f"{place}: {error}") from None
    except ValidationError as error:
        first = error.errors()[0]
        field, problem = ".".join(map(str, first["loc"][:3])), first["msg"]
        parts = place, field, problem.removeprefix("Value error, ")
        raise UserError(": ".join(filter(None, parts))) from None
    # Equal messages get the same group, so that copies fall on one side of a split.
    row.group = row.group or str(zlib.crc32(orjson.dumps([(m.role, m.text) for m in row.messages])))
    return row


def read_rows(paths: Iterable[Path]) -> list[Row]:
    rows: list[Row] = []
    for path in paths:
        before = len(rows)
        for number, line in _lines(path):
            place = f"{path}, line {number}"
            rows.append(parse_row(_parse_json(line, place), place, path.name.split(".")[0]))
            if len(rows) > MAX_ROWS:
                raise UserError(f"{place}: there are over {MAX_ROWS:,} rows; give a sample of them")
        if len(rows) == before:
            raise UserError(f"{path} has no rows; write one JSON object a line")
    _check_probes(rows)
    return rows


def _parse_json(line: str, place: str) -> Any:
    try:
        data = orjson.loads(line)  # stricter than `json`, but blind to repeated keys
        json.loads(line, object_pairs_hook=refuse_repeats)
    except orjson.JSONDecodeError as error:
        raise UserError(
            f"{place}: not JSON ({error.msg}); write one object a line, in UTF-8"
        ) from None
    except (UserError, RecursionError) as error:
        raise UserError(f"{place}: {error}") from None
    return data


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Non-blank lines with their numbers. A byte that is not UTF-8 makes its line invalid JSON."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, line in enumerate(iter(partial(file.readline, MAX_LINE + 1), ""), 1):
                if len(line) > MAX_LINE:
                    raise UserError(
                        f"{path}, line {number}: it has over {MAX_LINE:,} characters; "
                        "write one row a line"
                    )
                if line := line.removeprefix("\ufeff").strip():  # concatenated files keep BOMs
                    yield number, line
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is not a whole gzip file ({error}); copy it again") from None
    except OSError as error:
        raise UserError(
            f"cannot read {path}: {error.strerror}; give a .jsonl or .jsonl.gz"
        ) from None
