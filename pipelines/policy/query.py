"""Which reports an operator asks for. Memory and the store answer the same query."""

import re
from datetime import UTC, datetime
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from pipelines.policy.report import Action, Report, Status, Subject
from pipelines.policy.rules import AnyCase, OneSpelling, fold

MAX_LISTED = 10_000
END_OF_TIME = 2**62
UNLABELLED = "none"
LABELS = {"0": 0, "1": 1, "null": UNLABELLED}


class Position(NamedTuple):
    """A report's place in a list, whose greatest comes first."""

    created: int  # in microseconds
    request: str
    choice: int
    passes: int

    def __str__(self) -> str:
        return ".".join(map(str, self))

    @classmethod
    def parse(cls, text: str) -> "Position":
        created, request, choice, passes = text.split(".")
        return cls(int(created), request, int(choice), int(passes))


class Listed(NamedTuple):
    position: Position
    stored: bool  # if so, the store knows its label best, and whether it still exists
    label: int | None
    json: bytes


def position_of(subject: Subject) -> Position:
    return Position(round(subject.created * 1e6), subject.request, subject.choice, subject.passes)


def microseconds(time: Any) -> int:
    """Of Unix seconds or ISO 8601. A time without a zone is in UTC."""
    text = re.sub(r"([Tt ][\d:.]+) (?=\d\d(:?\d\d)?$)", r"\1+", str(time).strip())  # a URL's +
    if re.fullmatch(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?", text, re.ASCII):
        return round(min(max(float(text) * 1e6, -END_OF_TIME), END_OF_TIME))
    try:
        moment = datetime.fromisoformat(text.upper())
    except ValueError:
        raise ValueError("give Unix seconds or ISO 8601, such as 2027-01-31T09:00Z") from None
    return round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1e6)


def _check_cursor(text: str) -> str:
    if not re.fullmatch(r"\d{1,18}\.\w{1,64}\.\d{1,9}\.\d{1,9}", text, re.ASCII):
        raise ValueError("give the `next` of the page before")
    return text


Time = Annotated[int, BeforeValidator(microseconds, json_schema_input_type=str)]
Label = Annotated[
    Literal[0, 1, "none"], BeforeValidator(lambda text: LABELS.get(fold(text), fold(text)))
]


class Period(BaseModel, frozen=True):
    since: Time | None = None  # in microseconds
    until: Time | None = None
    client: Annotated[str, OneSpelling] | None = None

    @property
    def start(self) -> int:
        return self.since or 0

    @property
    def end(self) -> int:
        return END_OF_TIME if self.until is None else self.until


class SignalQuery(Period, frozen=True):
    signal: Annotated[str, AnyCase]


class Query(Period, frozen=True):
    action: Action | None = None
    status: Status | None = None
    rule: Annotated[str, OneSpelling] | None = None
    user: str | None = None
    id: str | None = None
    request: str | None = None
    trace_id: Annotated[str, AnyCase] | None = None
    label: Label | None = None
    limit: int = Field(default=50, ge=1, le=MAX_LISTED)
    cursor: Annotated[str, AfterValidator(_check_cursor)] | None = None

    @cached_property
    def before(self) -> Position | None:
        return Position.parse(self.cursor) if self.cursor else None

    def matches(self, report: Report) -> bool:
        subject = report.subject
        return (
            self.action in (None, report.action)
            and self.status in (None, report.status)
            and self.client in (None, subject.client)
            and self.user in (None, subject.user)
            and self.id in (None, subject.id)
            and self.request in (None, subject.request)
            and (self.rule is None or self.rule in report.fired_rules)
            and (self.trace_id is None or self.trace_id == subject.trace_id)
            and self.label in (None, UNLABELLED if report.label is None else report.label)
            and self.start <= (position := position_of(subject)).created < self.end
            and (self.before is None or position < self.before)
        )
