"""Reads a request's JSON, and refuses what would stall or break the code behind the gateway.

That code runs on the replica's one event loop, so what it spends on one caller delays all.
"""

import json
import math
from dataclasses import dataclass
from typing import Any

from starlette.datastructures import Headers
from starlette.types import Message, Receive

from serving.refusal import Refusal

MAX_ID = 1024  # characters of an id, which is kept after its request has ended
MAX_DEPTH = 100
MAX_VALUES = 2**17  # a list of whole numbers, such as token ids, counts as one
MAX_ITEMS = 8192  # in each of the LISTS, which vLLM is slow to validate
MIN_TEXT, TEXT_PER_TOKEN = 2**22, 16  # characters; see `text_limit`
MAX_SHARED = 2**20  # values and tokens that a batch copies into its conversations, in all
CHARACTERS_PER_ID = 4  # what a token id counts as, towards the limit on text
MAX_FORMAT_VALUES, MAX_FORMAT_TEXT = 2**14, 2**18  # in each of the FORMATS, which become a grammar
# These two are counted in the raw bytes before they are parsed, and so within strings too.
MAX_COMMAS, MAX_BRACKETS = 2**23, 2**21
SCANNED_CONTEXTS = 16  # a scan may have the text of so many prompts

SCANNING = ("/v1/scan", "/v1/moderations", "/beta/litellm_basic_guardrail_api")
LISTS = ("messages", "input", "previous_input_messages", "tools", "functions")
FORMATS = ("structured_outputs", "response_format", "text", "output_config")
IDS = ["request_id", "session_id", "previous_response_id", "cache_salt", "prompt_cache_key"]
IDS += ["user", "safety_identifier", "model"]
WORDS = ("stop", "stop_sequences", "bad_words")  # each of their strings is limited to MAX_ID too
JSON_TEXTS = ("arguments", "json", "structural_tag")  # strings that vLLM will parse as JSON
ID_HEADERS = ("x-request-id", "x-session-id")
MEDIA_KEYS = ("url", "data", "embeds")  # how the keys of images, audio and video end


@dataclass
class BodyReader:
    max_length: int  # the model's context, in tokens
    takes_media: bool

    def read(self, body: bytes, path: str) -> dict[str, Any]:
        """Returns {} for a body that is not a JSON object, which vLLM will then refuse."""
        brackets = sum(map(body.count, (b"[", b"{", b":")))
        if brackets > MAX_BRACKETS or body.count(b",") > MAX_COMMAS:
            limits = f"{MAX_COMMAS:,} commas and {MAX_BRACKETS:,} opening brackets and colons"
            raise Refusal(413, f"A request may have {limits}.")
        data = _parse(body, None)
        fields = data if isinstance(data, dict) else {"body": data}
        for name in LISTS:
            if isinstance(items := fields.get(name), list) and len(items) > MAX_ITEMS:
                raise Refusal(400, f"{name} may have {MAX_ITEMS:,} items at most.", name)
        for name in IDS:
            if isinstance(text := fields.get(name), str) and len(text) > MAX_ID:
                raise Refusal(400, f"{name} may have {MAX_ID:,} characters at most.", name)
        prompts = SCANNED_CONTEXTS if path in SCANNING else count_prompts(fields, path)
        most = text_limit(self.max_length * prompts)
        if _Walk(self.takes_media).measure(fields) > most:
            raise Refusal(413, f"The request has over {most:,} characters of text: send less.")
        if path.endswith("/batch"):  # whose other fields are copied for each conversation
            shared = _Walk(takes_media=False)
            size = shared.measure(fields | {"messages": None}) // CHARACTERS_PER_ID + shared.values
            if size * count_prompts(fields, path) > MAX_SHARED:
                limit = f"{MAX_SHARED:,} values or tokens' worth, times the conversations"
                raise Refusal(413, f"The fields beside a batch's messages may have {limit}.")
        return data if isinstance(data, dict) else {}


def replaying(body: bytes, receive: Receive) -> Receive:
    """A `receive` that gives a route the body that has been read already."""
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def reread() -> Message:
        return unread.pop() if unread else await receive()

    return reread


def text_limit(tokens: int) -> int:
    """The characters that a request may have, if its prompts have room for so many tokens."""
    return max(MIN_TEXT, TEXT_PER_TOKEN * tokens)


def check_id_headers(headers: Headers) -> None:
    for name in ID_HEADERS:
        if len(headers.get(name, "")) > MAX_ID:
            raise Refusal(400, f"The header {name} may have {MAX_ID:,} characters at most.")


def count_prompts(fields: dict[str, Any], path: str) -> int:
    prompts = fields.get("messages" if path.endswith("/batch") else "prompt")
    batches = path.endswith(("/batch", "/v1/completions", "/v1/completions/render", "/invocations"))
    if batches and isinstance(prompts, list) and prompts and isinstance(prompts[0], str | list):
        return len(prompts)
    return 1


@dataclass
class _Walk:
    """Visits every value of a body once, to count values and text and to check the limits."""

    takes_media: bool  # if so, the data of images, audio and video does not count as text
    values: int = 0
    characters: int = 0
    field: str | None = None  # the top-level field that is being visited, for error messages

    def measure(self, fields: dict[str, Any]) -> int:
        """Returns how many characters of text there are."""
        self._count(fields)
        for name, value in fields.items():
            self.field = None
            self._take_text(name, "")
            self.field = name[:100]
            values, characters = self.values, self.characters
            self._visit(value, name, 1)
            if name in FORMATS and (
                self.values - values > MAX_FORMAT_VALUES
                or self.characters - characters > MAX_FORMAT_TEXT
            ):
                limits = f"{MAX_FORMAT_VALUES:,} values and {MAX_FORMAT_TEXT:,} characters"
                raise self._refusal(f"may have {limits} at most")
        return self.characters

    def _visit(self, value: Any, key: str, depth: int) -> None:
        if isinstance(value, str):
            self._take_text(value, key)
            may_nest = key in JSON_TEXTS and value.count("[") + value.count("{") > MAX_DEPTH
            if may_nest and _depth(_parse(value, self.field)) > MAX_DEPTH:
                raise _too_deep(self.field)
        elif isinstance(value, float) and not math.isfinite(value):
            raise self._refusal("has a number that is not finite")
        elif isinstance(value, list | dict) and depth > MAX_DEPTH:
            raise _too_deep(self.field)
        elif isinstance(value, list) and {*map(type, value)} == {int}:
            self.characters += CHARACTERS_PER_ID * len(value)
        elif isinstance(value, list):
            self._count(value)
            for item in value:
                self._visit(item, key, depth + 1)
        elif isinstance(value, dict):
            self._count(value)
            for name, item in value.items():
                self._take_text(name, "")
                self._visit(item, name, depth + 1)

    def _count(self, items: list | dict) -> None:
        self.values += len(items)
        if self.values > MAX_VALUES:
            raise Refusal(413, f"A request may have {MAX_VALUES:,} values, beside token ids.")

    def _take_text(self, text: str, key: str) -> None:
        if key in WORDS and self.field in (key, "sampling_params") and len(text) > MAX_ID:
            raise self._refusal(f"may have {MAX_ID:,} characters a string at most")
        if not (self.takes_media and key.endswith(MEDIA_KEYS)):
            self.characters += len(text)
        try:
            text.isascii() or text.encode()
        except UnicodeEncodeError as error:
            code = f"\\u{ord(text[error.start]):x}"
            raise self._refusal(f"has {code}, which is half of a surrogate pair") from None

    def _refusal(self, problem: str) -> Refusal:
        return Refusal(400, f"{self.field or 'The request'} {problem}.", self.field)


def _parse(text: str | bytes, field: str | None) -> Any:
    """Uses the same parser as vLLM. Returns {} for invalid JSON, which is vLLM's to refuse."""
    try:
        return json.loads(text)
    except RecursionError:
        raise _too_deep(field) from None
    except ValueError:
        return {}


def _depth(value: Any) -> int:
    level, depth = [value], 0
    while containers := [each for each in level if isinstance(each, list | dict)]:
        contents = (each.values() if isinstance(each, dict) else each for each in containers)
        level = [item for items in contents for item in items]
        depth += 1
    return depth


def _too_deep(field: str | None) -> Refusal:
    message = f"{field or 'The request'} is nested more than {MAX_DEPTH} levels deep."
    return Refusal(400, message, field)
