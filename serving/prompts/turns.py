"""Links the turns of a conversation, so that a refit of the thresholds counts it once."""

import hashlib
import json
from collections.abc import Iterable
from itertools import dropwhile
from typing import Any

from serving.prompts.redaction import Redaction


def name_turn(
    client: str, session: str, conversation: Redaction | None, tokens: Iterable[int]
) -> tuple[str | None, str | None]:
    """A name for this prompt, and that of the prompt or the id of the Response that it continues.

    The turn before had all the messages up to the model's last answer.
    """
    if session:
        return _name(client, session), None
    if not conversation:
        return None, None
    if not (messages := [*conversation.messages]):
        return _name(client, hash((*tokens,))), None
    request = conversation.request
    continued = None if "messages" in request else request.get("previous_response_id")
    setting = client, continued, request.get("system"), request.get("instructions")
    answered = dropwhile(lambda message: not _is_answer(message), reversed(messages))
    earlier = [*dropwhile(_is_answer, answered)][::-1]
    previous = _name(setting, earlier) if earlier else None
    return _name(setting, messages), continued if isinstance(continued, str) else previous


def _is_answer(message: Any) -> bool:
    """The Responses API gives the model's reasoning and calls no role."""
    if not isinstance(message, dict):
        return False
    kind = str(message.get("type"))
    return message.get("role") == "assistant" or kind.endswith(("reasoning", "_call"))


def _name(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]
