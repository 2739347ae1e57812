"""`/v1/scan` and `/v1/moderations`. The gateway has checked the key and the size by now."""

from typing import Annotated, Any, Self

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field, model_validator
from starlette.responses import JSONResponse, Response

from pipelines.policy.rules import Policy
from serving.api.fields import MAX_SPANS, end_user, read_conversations, read_fields
from serving.prompts.untrusted import Span
from serving.refusal import Refusal
from serving.scanning.items import Item, Result
from serving.scanning.scanner import Scanner

MAX_DOCUMENTS = 2048  # of one request
UNREAD = {"documents": "input", "functions": "tools", "system": "messages"}
Objects = Annotated[list[dict[str, Any]], Field(fail_fast=True)]
Documents = Annotated[list[str], Field(min_length=1, max_length=MAX_DOCUMENTS, fail_fast=True)]


class ScanRequest(BaseModel, extra="allow"):
    """A conversation, or documents. A chat request's other fields are ignored."""

    messages: Annotated[Objects, Field(min_length=1)] | None = None
    tools: Objects | None = None
    untrusted_spans: list[Span] | None = Field(default=None, max_length=MAX_SPANS)
    input: str | Documents | None = None
    cache_salt: str | None = Field(default=None, min_length=1)

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (self.messages is None) == (self.input is None):
            raise ValueError("give either `messages` or `input`")
        if self.messages is None and (self.tools or self.untrusted_spans):
            raise ValueError("`tools` and `untrusted_spans` go with `messages`")
        for name, instead in UNREAD.items():
            if (self.model_extra or {}).get(name):
                raise ValueError(f"a scan does not read `{name}`: put that into `{instead}`")
        return self


class ModerationRequest(BaseModel, extra="allow"):
    input: str | Documents | Annotated[Objects, Field(min_length=1)]  # parts are one document


def scan_routes(scanner: Scanner) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/scan")
    async def scan(body: ScanRequest, request: Request) -> Response:
        """Judges a conversation, or each of some documents, without answering."""
        policy, given = scanner.policy, body.input
        if given is None:
            items = [conversation(dict(body), policy)]
        else:
            texts = [given] if isinstance(given, str) else given
            items = [Item.document(text, body.cache_salt) for text in texts]
        name, results = await scanner.scan(request, policy, items, end_user(dict(body)))
        return JSONResponse({"id": name, "results": [*map(_scan_result, items, results)]})

    @router.post("/v1/moderations")
    async def moderate(body: ModerationRequest, request: Request) -> Response:
        """The same for documents, in the shape of OpenAI's moderations."""
        policy, given = scanner.policy, body.input
        several = isinstance(given, list) and isinstance(given[0], str)
        items = [*map(Item.document, given if several else [given])]  # type: ignore[arg-type]
        name, results = await scanner.scan(request, policy, items, end_user(dict(body)))
        rules = [rule.name for rule in policy.rules]
        answers = [_moderation(result, rules) for result in results]
        return JSONResponse({"id": name, "model": scanner.admission.model, "results": answers})

    return router


def conversation(data: dict[str, Any], policy: Policy) -> Item:
    """`data` has the fields of a chat request."""
    for index, message in enumerate(data["messages"]):
        content = message.get("content")
        parts = content if isinstance(content, list) else []
        if not (isinstance(message.get("role"), str) and isinstance(content, str | list | None)):
            problem = "needs a `role`, and its `content` must be text or a list of parts"
            raise Refusal(400, f"messages[{index}] {problem}.", "messages")
        if not all(isinstance(part, str | dict) for part in parts):
            raise Refusal(400, f"Each part of messages[{index}] must be an object.", "messages")
    # The other names are passed on too, in case one is a misspelling of ours.
    data = dict.fromkeys(data) | {name: data.get(name) for name in ScanRequest.model_fields}
    fields, _ = read_fields(data, "/v1/scan", policy)
    ((trust, _),) = read_conversations(data, fields, "/v1/scan", policy)
    kept = ("messages", "tools", "cache_salt")
    return Item({name: data[name] for name in kept if data.get(name)}, trust)


def _scan_result(item: Item, result: Result) -> dict[str, Any]:
    answer, cut = result.outcome.to_json(passages=True) | {"redacted": None}, result.redacted
    if cut:
        messages = cut["messages"]
        answer["redacted"] = messages if item.is_conversation else messages[0]["content"]
    if cut and cut.get("tools") != item.fields.get("tools"):
        answer["redacted_tools"] = cut["tools"]
    return answer


def _moderation(result: Result, rules: list[str]) -> dict[str, Any]:
    outcome = result.outcome
    return {
        "flagged": outcome.action != "allow",
        "categories": {rule: rule in outcome.rules for rule in rules},
        "category_scores": {rule: float(rule in outcome.rules) for rule in rules},
        "category_applied_input_types": {rule: ["text"] for rule in rules},
        "verdict": outcome.to_json(passages=True),
    }
