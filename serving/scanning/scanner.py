"""The one function behind every scanning route: from conversations and documents to verdicts."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, count
from typing import Any, Protocol, TypeVar

from cachetools import LRUCache
from starlette.requests import ClientDisconnect, Request

from analyzers.detectors.marks import DOCUMENT
from pipelines.formats.marks import Passage
from pipelines.messages import Ended, Verdict
from pipelines.policy.report import Cut, Report
from pipelines.policy.rules import Policy
from serving.api.admission import Admission
from serving.api.exchange import Exchange
from serving.api.request import WatchedRequest
from serving.attention.options import AttentionOptions
from serving.clients.keys import CALLER
from serving.prompts.redaction import ROUNDS
from serving.prompts.repeats import count_repeats
from serving.prompts.untrusted import Text, Trust
from serving.refusal import Refusal
from serving.scanning.excerpts import (
    excerpt_tokens,
    has_media,
    has_rival_texts,
    joined,
    left_out,
    seams,
    split,
)
from serving.scanning.items import CLEAN, Item, Reading, Result, conclude
from serving.settings.profiles import judges_documents

MAX_AT_ONCE = 64  # sequences of one scan
CHARACTERS_PER_SEQUENCE = 4096  # for a guess of how many it could use
REMEMBERED_EXCERPTS = 100_000  # which take some 30 MB
LEAD = "Read the following, then answer.\n\n"  # before a document, as in the calibration's rows
T = TypeVar("T")
R = TypeVar("R")


class Model(Protocol):
    """See `serving/engine/frontend/reading.py`."""

    max_length: int
    has_chat_template: bool

    def count_tokens(self, text: str) -> int: ...
    async def read(self, fields: Mapping[str, Any]) -> bool: ...


@dataclass(eq=False, repr=False)
class Scanner:
    admission: Admission
    model: Model
    # Hashes of excerpts that were found clean. A long conversation sends them again on each turn.
    clean: LRUCache[bytes, bool] = field(default_factory=lambda: LRUCache(REMEMBERED_EXCERPTS))
    # Not the event loop's own threads, in which the marks of other requests would wait for it.
    thread: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(2, "scans"))

    @property
    def policy(self) -> Policy:
        return CALLER.get().policy

    async def scan(
        self, request: Request, policy: Policy, items: list[Item], user: str | None = None
    ) -> tuple[str, list[Result]]:
        """The scan's id, under which its reports are stored, and a result for each item."""
        counts_calls = any(rule.signal == "tools.repeats" for rule in policy.rules)
        if not (judges_documents(policy) or (counts_calls and items[0].is_conversation)):
            cure = "add a rule on injection.score, which needs a profile for the model"
            raise Refusal(400, f"No rule of the policy can fire on a document: {cure}.")
        limits, texts = self.admission.limits, [text for item in items for text in item.texts]
        useful = len(texts) + sum(len(text.characters) for text in texts) // CHARACTERS_PER_SEQUENCE
        at_once = max(1, min(useful, MAX_AT_ONCE, (limits.max_sequences - limits.sequences) // 2))
        if (client := CALLER.get().client) and client.max_sequences:
            at_once = min(at_once, max(1, client.max_sequences // 2))
        async with self.admission.admit(request.scope, at_once, scans=True) as exchange:
            exchange.user = user
            scan = _Scan(self, exchange, at_once, count(len(items)))
            judging = scan.each(lambda index: scan.judge(items[index], index), range(len(items)))
            work = asyncio.create_task(judging)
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
    at_once: int
    further_choices: Iterator[int]  # an item's first report has its index as `choice`

    def __post_init__(self) -> None:
        self.room = asyncio.Semaphore(self.at_once)

    async def judge(self, item: Item, index: int) -> Result:
        """A conversation is read whole if it can be. All other untrusted text is read alone."""
        choices, messages = chain([index], self.further_choices), item.fields["messages"]
        readings, unread, whole = [], item.texts, None
        if has_media(messages):  # whose addresses must not be fetched either
            readings.append(await self._unreadable(next(choices)))
        elif item.is_conversation and (whole := await self._read(item.fields, item.trust, index)):
            next(choices)
            # vLLM drops unknown keys as it parses, and its places are then not the caller's.
            whole = whole if not whole.cuts or item.cut(whole.cuts)[0] == whole.removed else None
        if whole:
            readings.append(whole)
            if not has_rival_texts(messages):
                unread = left_out(item.texts, whole.marks) if whole.marks else []
        elif (repeats := count_repeats(messages)) > 1:  # no excerpt would show those
            fields, choice = self._alone("Go on.", item), next(choices)
            found = await self._read(fields, Trust(()), choice, tool_repeats=repeats)
            readings.append(found or await self._unreadable(choice))
        texts = [*joined(unread)]

        def read(text: Text) -> Awaitable[list[Reading]]:
            """The latest text is read in any case, so that each result has a report."""
            recall = item.is_conversation and bool(readings or text is not texts[-1])
            return self._read_text(text, item, choices, recall)

        readings += chain(*await self.each(read, texts))
        return await self._aside(conclude, item, readings) if readings else Result(CLEAN.outcome)

    async def _read_text(
        self, text: Text, item: Item, choices: Iterator[int], recall: bool
    ) -> list[Reading]:
        model, readings, cuts = self.scanner.model, [], list[Cut]()
        read: list[tuple[Text, list[Passage]]] = []
        most = excerpt_tokens(model.max_length)
        excerpts: list[Text] = await self._aside(list, split(text, model.count_tokens, most))
        for _ in range(1 + ROUNDS):
            work = partial(self._read_excerpt, item, choices, recall, cuts)
            readings += (found := await self.each(work, excerpts))
            read += zip(excerpts, ([cut.passage for cut in one.cuts] for one in found), strict=True)
            cuts = [*{cut for each in readings for cut in each.cuts}]
            if not (excerpts := [*seams(text, read, most)]) or any(cut.whole for cut in cuts):
                return readings
        return [*readings, CLEAN._replace(cuts=[cuts[0]._replace(whole=True)])]

    async def _read_excerpt(
        self, item: Item, choices: Iterator[int], recall: bool, cuts: list[Cut], text: Text
    ) -> Reading:
        exchange, clean = self.exchange, self.scanner.clean
        fields = self._alone(LEAD * (DOCUMENT in text.marks) + text.characters, item)
        setting = ascii([exchange.judges, fields]).encode()
        name = hashlib.sha256(setting + text.marks.tobytes()).digest()
        if recall and not cuts and clean.get(name):
            return CLEAN
        within = [
            cut for cut in cuts if text.start < cut.passage.end and cut.passage.start < text.end
        ]
        reading = await self._read(
            fields, Trust(excerpt=text, cuts=within), choice := next(choices)
        )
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
        return Reading(outcome, [*redaction.cuts.values()], redaction.removed, sequence.marks)

    def _request(self, choice: int) -> WatchedRequest:
        attention = AttentionOptions(None, [], False)
        return WatchedRequest(self.exchange, None, attention, first_choice=choice)

    async def _unreadable(self, choice: int) -> Reading:
        (subject,), policy = self._request(choice).add_choices(1, "", None), self.exchange.policy
        await self.scanner.admission.relay.policy_actors.choose().send(
            Ended(subject, policy, "unreadable", 0)
        )
        (report := Report(subject, policy)).end("unreadable")
        self.exchange.note(subject, [Verdict(report.status, report.action, reason=report.reason)])
        return Reading(report.outcome())

    async def each(self, work: Callable[[T], Awaitable[R]], given: Sequence[T]) -> list[R]:
        """A few at once, as a task for each of very many would hold up the event loop."""
        waiting, results = enumerate(given), {}

        async def go_on() -> None:
            for index, one in waiting:
                results[index] = await work(one)

        async with asyncio.TaskGroup() as group:
            for _ in range(min(self.at_once, len(given))):
                group.create_task(go_on())
        return [results[index] for index in range(len(given))]

    def _aside(self, function: Callable[..., R], *args: Any) -> Awaitable[R]:
        return asyncio.wrap_future(self.scanner.thread.submit(function, *args))
