"""The one function behind every scanning route: from conversations and documents to verdicts."""

import asyncio
import hashlib
from collections.abc import Coroutine, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import chain, count
from typing import Any, NamedTuple, Protocol, TypeVar

from cachetools import LRUCache
from starlette.requests import ClientDisconnect, Request

from analyzers.detectors.marks import DOCUMENT
from pipelines.formats.marks import Marks, in_order
from pipelines.messages import Ended
from pipelines.policy.report import ACTIONS, STATUSES, Cut, Outcome, Report
from pipelines.policy.rules import Policy
from serving.api.admission import Admission
from serving.api.exchange import Exchange
from serving.api.request import WatchedRequest
from serving.attention.options import AttentionOptions
from serving.prompts.redaction import ROUNDS
from serving.prompts.repeats import count_repeats
from serving.prompts.untrusted import Text, Trust
from serving.prompts.walk import Walk
from serving.refusal import Refusal
from serving.scanning.excerpts import excerpt_tokens, has_media, left_out, merged, seams, split
from serving.settings.profiles import judges_documents

MAX_AT_ONCE = 64  # sequences of one scan
CHARACTERS_PER_SEQUENCE = 4096  # for a guess of how many it could use
REMEMBERED_EXCERPTS = 100_000  # which take some 30 MB
LEAD = "Read the following, then answer.\n\n"  # before a document, as in the calibration's rows
T = TypeVar("T")


class Model(Protocol):
    """See `serving/engine/frontend/reading.py`."""

    max_length: int
    has_chat_template: bool

    def count_tokens(self, text: str) -> int: ...
    async def read(self, fields: Mapping[str, Any]) -> bool: ...


@dataclass
class Item:
    """What gets one result."""

    fields: dict[str, Any]  # `messages`, and perhaps `tools` and `cache_salt`, as in a chat request
    trust: Trust
    is_conversation: bool = True

    @classmethod
    def document(cls, content: str | list[dict], cache_salt: str | None = None) -> "Item":
        fields = {"messages": [{"role": "tool", "content": content}], "cache_salt": cache_salt}
        return cls(fields, Trust(["tool"]), is_conversation=False)

    def __post_init__(self) -> None:
        (walk := Walk(self.trust)).fields(self.fields)
        self.texts = walk.texts


class Result(NamedTuple):
    outcome: Outcome
    redacted: dict[str, Any] | None = None  # the item's `messages` and `tools`, if any text is cut


class Reading(NamedTuple):
    """Of one prompt, after all its passes."""

    outcome: Outcome
    cuts: Sequence[Cut] = ()
    marks: Marks | None = None


CLEAN = Reading(Outcome("checked", "allow", [], []))


@dataclass(eq=False, repr=False)
class Scanner:
    admission: Admission
    model: Model
    # Hashes of excerpts that were found clean. A long conversation sends them again on each turn.
    clean: LRUCache[bytes, bool] = field(default_factory=lambda: LRUCache(REMEMBERED_EXCERPTS))

    @property
    def policy(self) -> Policy:
        return self.admission.policy.current

    async def scan(
        self, request: Request, policy: Policy, items: list[Item]
    ) -> tuple[str, list[Result]]:
        """The scan's id, under which its reports are stored, and a result for each item."""
        counts_calls = any(rule.signal == "tools.repeats" for rule in policy.rules)
        if not (judges_documents(policy) or (counts_calls and items[0].is_conversation)):
            cure = "add a rule on injection.score, which needs a profile for the model"
            raise Refusal(400, f"No rule of the policy can fire on a document: {cure}.")
        limits, texts = self.admission.limits, [text for item in items for text in item.texts]
        useful = len(texts) + sum(len(text.characters) for text in texts) // CHARACTERS_PER_SEQUENCE
        at_once = max(1, min(useful, MAX_AT_ONCE, (limits.max_sequences - limits.sequences) // 2))
        async with self.admission.admit(request.scope, policy, at_once, scans=True) as exchange:
            scan = _Scan(self, exchange, asyncio.Semaphore(at_once), count(len(items)))
            work = asyncio.create_task(_together(map(scan.judge, items, count())))
            leaving = asyncio.ensure_future(request.receive())  # after the body, only that comes
            try:
                await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
            finally:
                leaving.cancel()
                work.cancel()
                await asyncio.wait([work])
            if work.cancelled():
                raise ClientDisconnect
            exchange.http_status = 200
            return str(exchange.response_id), work.result()


@dataclass(eq=False, repr=False)
class _Scan:
    scanner: Scanner
    exchange: Exchange
    room: asyncio.Semaphore
    further_choices: Iterator[int]  # an item's first report has its index as `choice`

    async def judge(self, item: Item, index: int) -> Result:
        """A conversation is read whole if it can be. All other untrusted text is read alone."""
        choices, messages = chain([index], self.further_choices), item.fields["messages"]
        readings, unread, whole = [], item.texts, None
        if has_media(messages):  # whose addresses must not be fetched either
            readings.append(await self._unreadable(next(choices)))
        elif item.is_conversation:
            whole = await self._read(item.fields, item.trust, next(choices))
        if whole:
            readings.append(whole)
            unread = left_out(item.texts, whole.marks) if whole.marks else []
        elif (repeats := count_repeats(messages) or 0) > 1:  # no excerpt would show those
            fields, choice = self._alone("Go on.", item), next(choices)
            found = await self._read(fields, Trust(()), choice, tool_repeats=repeats)
            readings.append(found or await self._unreadable(choice))
        readings += chain(*await _together(self._read_text(text, item, choices) for text in unread))
        return await asyncio.to_thread(_conclude, item, readings)

    async def _read_text(self, text: Text, item: Item, choices: Iterator[int]) -> list[Reading]:
        model, readings, read, cuts = self.scanner.model, [], [], list[Cut]()
        most = excerpt_tokens(model.max_length)
        excerpts = await asyncio.to_thread(list, split(text, model.count_tokens, most))
        for _ in range(1 + ROUNDS):
            work = (self._read_excerpt(each, item, next(choices), cuts) for each in excerpts)
            readings += await _together(work)
            read += excerpts
            cuts = [*{cut for each in readings for cut in each.cuts}]
            excerpts = [*seams(text, (cut.passage for cut in cuts), read, most)]
            if not excerpts or any(cut.whole for cut in cuts):
                return readings
        return [*readings, CLEAN._replace(cuts=[cuts[0]._replace(whole=True)])]

    async def _read_excerpt(self, text: Text, item: Item, choice: int, cuts: list[Cut]) -> Reading:
        exchange, clean = self.exchange, self.scanner.clean
        fields = self._alone(LEAD * (DOCUMENT in text.marks) + text.characters, item)
        judges = exchange.policy.hash, exchange.profile and exchange.profile.hash
        name = hashlib.sha256(ascii([judges, fields]).encode() + text.marks.tobytes()).digest()
        if item.is_conversation and not cuts and clean.get(name):
            return CLEAN
        end = text.start + len(text.characters)
        within = [cut for cut in cuts if text.start < cut.passage.end and cut.passage.start < end]
        reading = await self._read(fields, Trust(excerpt=text, cuts=within), choice)
        if item.is_conversation and reading and reading.outcome == CLEAN.outcome:
            clean[name] = True
        return reading._replace(marks=None) if reading else await self._unreadable(choice)

    def _alone(self, text: str, item: Item) -> dict[str, Any]:
        fields = {"cache_salt": item.fields.get("cache_salt")}
        if self.scanner.model.has_chat_template:
            return fields | {"messages": [{"role": "user", "content": text}]}
        return fields | {"prompt": text}

    async def _read(
        self, fields: dict[str, Any], trust: Trust, choice: int, tool_repeats: int | None = None
    ) -> Reading | None:
        """One prompt, in as many passes as its cuts take. None if the model cannot take it."""
        messages = fields.get("messages") or [fields["prompt"]]
        async with self.room:
            redaction = self.scanner.admission.redaction(self.exchange, trust, fields, messages)
            request = replace(self._request(choice), tool_repeats=tool_repeats)
            request.redactions = [redaction] if self.exchange.profile else None
            while True:
                try:
                    with request.current():
                        await self.scanner.model.read(deepcopy(fields))
                    task = request.verdicts.get(choice)
                finally:
                    request.close()
                verdict = await asyncio.shield(task) if task else None
                if not request.superseded:
                    break
                request = replace(request, passes=request.passes + 1)
        if not (verdict and verdict.outcome):
            return None
        sequence, outcome = request.sequences[choice], verdict.outcome
        if sequence.cuts:  # no further pass is left for them
            outcome = outcome._replace(action="block")
        return Reading(outcome, [*redaction.cuts.values()], sequence.marks)

    def _request(self, choice: int) -> WatchedRequest:
        attention = AttentionOptions(None, [], False)
        return WatchedRequest(self.exchange, None, attention, first_choice=choice)

    async def _unreadable(self, choice: int) -> Reading:
        (subject,), policy = self._request(choice).add_choices(1, "", None), self.exchange.policy
        await self.scanner.admission.relay.policy_actor.send(
            Ended(subject, policy, "unreadable", 0)
        )
        (report := Report(subject, policy)).end("unreadable")
        return Reading(report.outcome())


def _conclude(item: Item, readings: list[Reading]) -> Result:
    """The worst of the readings. The cuts are made in the whole text, which may be JSON."""
    outcomes = [each.outcome for each in (CLEAN, *readings)]
    action = max((each.action for each in outcomes), key=ACTIONS.index)
    outcome = Outcome(
        max((each.status for each in outcomes), key=STATUSES.index),
        action,
        [*dict.fromkeys(rule for each in outcomes for rule in each.rules)],
        merged(passage for each in outcomes if each.action == action for passage in each.passages),
    )
    if action != "redact":
        return Result(outcome)
    walk = Walk(replace(item.trust, cuts=[cut for each in readings for cut in each.cuts]))
    redacted = walk.fields(item.fields)
    if not walk.removed:  # the passages have nothing but the punctuation and numbers of JSON
        return Result(outcome._replace(action="flag"))
    return Result(outcome._replace(passages=in_order(walk.removed)), redacted)


async def _together(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(each) for each in work]
    return [task.result() for task in tasks]
