"""Joins what the policy actors have in memory with what the store has."""

import asyncio
from dataclasses import dataclass
from typing import Any

import orjson

from pipelines.messages import Away
from pipelines.policy.query import Listed, Position, Query
from serving.refusal import Refusal
from serving.relay.policy_client import ACTOR_AWAY, PolicyActors

UNKNOWN = "No report has this {}: it is unknown or expired."


@dataclass
class Reports:
    actors: PolicyActors
    has_store: bool

    async def page(self, query: Query) -> dict[str, Any]:
        found, gap = await self._gather("recent", query)
        shown, more = found[: query.limit], len(found) > query.limit
        return _answer(shown, gap) | {"next": str(shown[-1].position) if more else None}

    async def find(self, response_id: str, request: str | None) -> dict[str, Any]:
        """The last pass of each choice, of the newest request."""
        found, gap = await self._gather("find", response_id, request)
        if not found:
            raise Refusal(503, gap) if gap else Refusal(404, UNKNOWN.format("response id"))
        own = [each for each in found if each.position.request == found[0].position.request]
        by_choice = {each.position.choice: each for each in reversed(own)}
        return _answer([by_choice[choice] for choice in sorted(by_choice)], gap)

    async def label(self, request: str, choice: int, label: int | None) -> None:
        answers, gap = await self._ask_all("label", request, choice, label)
        if True not in answers:
            gap = next((_sentence(each) for each in answers if isinstance(each, Away)), gap)
            raise Refusal(503, gap) if gap else Refusal(404, UNKNOWN.format("request and choice"))

    async def figures(self, what: str, *args: Any) -> dict[str, Any]:
        if not self.has_store:
            raise Refusal(409, "This needs a store, and the server runs with --store none.")
        await self._ask_all("flush")
        return await self._read_store(what, *args)

    async def _gather(self, what: str, *args: Any) -> tuple[list[Listed], str | None]:
        """Newest first, with the reason if some may be missing.

        Memory is read first, so a report that is stored meanwhile is seen twice rather than never.
        """
        answers, gap = await self._ask_all(what, *args)
        found = {each.position: each for answer in answers for each in answer}
        if self.has_store:
            try:
                stored = await self._read_store(what, *args)
                found = _joined(found, stored, drop=what == "recent")
            except Refusal as refusal:
                gap = refusal.args[1]
        return sorted(found.values(), reverse=True), gap

    async def _ask_all(self, method: str, *args: Any) -> tuple[list[Any], str | None]:
        asked = self.actors.answering or self.actors.all
        calls = (actor.read(method, *args) for actor in asked)
        answers = await asyncio.gather(*calls, return_exceptions=True)
        failures = [each for each in answers if isinstance(each, BaseException)]
        for failure in failures:
            if not isinstance(failure, Refusal) or len(failures) == len(asked):
                raise failure
        answers = [each for each in answers if not isinstance(each, BaseException)]
        return answers, ACTOR_AWAY if len(answers) < len(self.actors.all) else None

    async def _read_store(self, what: str, *args: Any) -> Any:
        if isinstance(answer := await self.actors.choose().call("read_store", what, *args), Away):
            raise Refusal(503, _sentence(answer))
        return answer


def _joined(
    memory: dict[Position, Listed], stored: list[Listed], drop: bool
) -> dict[Position, Listed]:
    """Memory has more of a report than the store, but another server may have changed its label.

    With `drop`, a stored report that the store does not list is left out.
    """
    joined = {position: each for position, each in memory.items() if not (drop and each.stored)}
    for each in stored:
        if (own := memory.get(each.position, each)).label != each.label:
            own = own._replace(json=orjson.dumps(orjson.loads(own.json) | {"label": each.label}))
        joined[each.position] = own
    return joined


def _answer(reports: list[Listed], gap: str | None) -> dict[str, Any]:
    answer = {"reports": [orjson.Fragment(each.json) for each in reports]}
    return answer | ({"incomplete": gap} if gap else {})


def _sentence(away: Away) -> str:
    return f"{away.cause[0].upper()}{away.cause[1:].rstrip('.')}."
