"""LiteLLM's generic guardrail API: what its proxy asks before it calls a model elsewhere.

It sends a request twice: as bare `texts`, and as chat messages, which have the roles. Either can
have text that the other lacks, and it writes only one of the two back into the request.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from copy import deepcopy
from itertools import groupby
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field
from starlette.responses import JSONResponse, Response

from pipelines.policy.rules import Policy
from serving.prompts.untrusted import Trust
from serving.refusal import Refusal
from serving.scanning.excerpts import has_media
from serving.scanning.items import Item, Result
from serving.scanning.routes import MAX_DOCUMENTS, Objects, conversation
from serving.scanning.scanner import Scanner

Messages = list[dict[str, Any]]
Strings = Annotated[list[str], Field(fail_fast=True)]
CONVERSATION, REST = "conversation", "rest"  # items have these names, or else their text's index
Name = str | int
IMAGE = {"role": "user", "content": [{"type": "image_url"}]}
UNCHANGED = {"action": "NONE"}


class GuardrailRequest(BaseModel):
    """LiteLLM's other fields, such as `model`, are ignored."""

    input_type: Literal["request", "response"]
    texts: Strings | None = None
    structured_messages: Objects | None = None
    tools: Objects | None = None
    tool_calls: Objects | None = None
    images: Strings | None = None


def litellm_routes(scanner: Scanner) -> APIRouter:
    router = APIRouter()

    @router.post("/beta/litellm_basic_guardrail_api")
    async def guard(body: GuardrailRequest, request: Request) -> Response:
        """Judges a request that LiteLLM's proxy is about to send, by the policy's mode."""
        policy = scanner.policy
        if body.input_type == "response" or not (guarded := Guarded(body, policy)).items:
            return JSONResponse(UNCHANGED)
        name, results = await scanner.scan(request, policy, [*guarded.items.values()])
        return JSONResponse(guarded.answer(name, results) if policy.enforces else UNCHANGED)

    return router


class Guarded:
    """One request as items to scan, and the way back from their results."""

    def __init__(self, body: GuardrailRequest, policy: Policy) -> None:
        self.texts, self.tools = body.texts or [], body.tools
        self.messages = body.structured_messages or []
        self.items: dict[Name, Item] = {}
        if self.messages:
            fields = {"messages": self.messages, "tools": self.tools}
            self.items[CONVERSATION] = conversation(fields, policy)
        self.places = _find_places(self.texts, self.messages)
        if len(documents := [*self._without_role()]) > MAX_DOCUMENTS:
            problem = f"texts may have {MAX_DOCUMENTS:,} items that are in no message, at most."
            raise Refusal(400, problem, "texts")
        self.items |= {index: Item.document(self.texts[index]) for index in documents}
        if any((rest := _rest(body)).values()):
            self.items[REST] = Item(rest, Trust(policy.untrusted_roles), is_conversation=False)

    def _without_role(self) -> Iterator[int]:
        """The texts that no message has. On `/v1/messages` an assistant's parts come joined."""
        said = {*_texts([each for each in self.messages if each["role"] == "assistant"])}
        for placed, group in groupby(range(len(self.texts)), self.places.__contains__):
            run = [*group]
            if not (placed or "".join(self.texts[index] for index in run) in said):
                yield from run

    def answer(self, scan: str, results: list[Result]) -> dict[str, Any]:
        named = dict(zip(self.items, results, strict=True))
        if blocked := {name: r for name, r in named.items() if r.outcome.action == "block"}:
            return _blocked(scan, blocked)
        if not (
            cut := {name: result.redacted for name, result in named.items() if result.redacted}
        ):
            return UNCHANGED
        if changes := self._changes(cut):
            return {"action": "GUARDRAIL_INTERVENED"} | changes
        return _blocked(scan, {name: named[name] for name in cut}, "LiteLLM cannot apply the cut")

    def _changes(self, cut: dict[Name, dict[str, Any]]) -> dict[str, Any] | None:
        """None if LiteLLM would leave some of what was cut in the request."""
        fields = cut.get(CONVERSATION, {})
        messages, tools = fields.get("messages", self.messages), fields.get("tools", self.tools)
        in_messages = _texts(messages)
        documents = {n: cut[n]["messages"][0]["content"] for n in cut if isinstance(n, int)}
        new = {index: in_messages[place] for index, place in self.places.items()} | documents
        texts = [new.get(index, text) for index, text in enumerate(self.texts)]
        # Given messages, LiteLLM ignores `texts`, and loses what a chat message cannot express.
        needs_messages = not self._texts_suffice(texts, messages)
        if REST in cut or (needs_messages and documents):
            return None
        changes: dict[str, Any] = {"texts": texts}
        changes |= {"structured_messages": messages} if needs_messages else {}
        return changes | ({"tools": tools} if tools and tools != self.tools else {})

    def _texts_suffice(self, texts: list[str], messages: Messages) -> bool:
        """Whether `texts` make these messages. Equal texts that are cut apart could be mixed up."""
        if messages == self.messages:
            return True
        holders = [*_holders(written := deepcopy(self.messages))]
        for index, place in self.places.items():
            holder, key = holders[place]
            holder[key] = texts[index]
        before, after = self.texts + _texts(self.messages), texts + _texts(messages)
        return written == messages and len({*zip(before, after, strict=True)}) == len({*before})


def _holders(messages: Messages) -> Iterator[tuple[dict[str, Any], str]]:
    """The places from which LiteLLM takes `texts`: each an object and its key."""
    for message in messages:
        if isinstance(content := message.get("content"), str):
            yield message, "content"
        for part in content if isinstance(content, list) else ():
            if isinstance(part, dict) and isinstance(part.get("text"), str):
                yield part, "text"


def _texts(messages: Messages) -> list[str]:
    return [holder[key] for holder, key in _holders(messages)]


def _find_places(texts: list[str], messages: Messages) -> dict[int, int]:
    """For each text that the messages have, its index among theirs. Equal ones pair in order."""
    free: dict[str, deque[int]] = defaultdict(deque)
    for place, text in enumerate(_texts(messages)):
        free[text].append(place)
    return {index: free[text].popleft() for index, text in enumerate(texts) if free[text]}


def _rest(body: GuardrailRequest) -> dict[str, Any]:
    """The calls, images and tools that are not read with the messages. LiteLLM takes none back."""
    messages = body.structured_messages or []
    made = (each.get("tool_calls") for each in messages)
    calls = [call for each in made if isinstance(each, list) for call in each]
    known = {str(call.get("id")) for call in calls if isinstance(call, dict)}
    others = [call for call in body.tool_calls or () if str(call.get("id")) not in known]
    rest: Messages = [{"role": "assistant", "tool_calls": others}] if others else []
    rest += [IMAGE] if body.images and not has_media(messages) else []
    return {"messages": rest, "tools": None if messages else body.tools}


def _blocked(scan: str, results: dict[Name, Result], *further: str) -> dict[str, Any]:
    """LiteLLM shows the reason to its caller, so it has no score and none of the text."""
    outcomes = [result.outcome for result in results.values()]
    rules = dict.fromkeys(rule for outcome in outcomes for rule in outcome.rules)
    places = dict.fromkeys(place for each in results.items() for place in _places_of(*each))
    where = f" on {', '.join(places)}" if places else ""
    causes = [f"{', '.join(map(repr, rules))} fired{where}"] if rules else []
    if any(outcome.status == "unchecked" for outcome in outcomes):
        causes.append("some of it could not be checked")
    reason = f"Headwatch blocked this request ({scan}): {', and '.join([*causes, *further])}."
    return {"action": "BLOCKED", "blocked_reason": reason}


def _places_of(name: Name, result: Result) -> Iterator[str]:
    """A field's path has keys that the caller wrote, so only its start is given."""
    for message, field in (passage.source for passage in result.outcome.passages):
        if isinstance(name, int):
            yield f"texts[{name}]"
        elif field and field.startswith("tools"):
            yield field.partition(".")[0]
        elif name == REST:
            yield "tool_calls"
        else:
            yield field.partition(".")[0] if field else f"messages[{message}]"
