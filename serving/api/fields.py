"""The fields that Headwatch reads in a generating request's body. vLLM validates the others."""

import re
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from pipelines.errors import UserError
from pipelines.policy.rules import Policy
from serving.api.body import MAX_ID, count_prompts
from serving.attention.options import AttentionFields, read_attention_fields
from serving.prompts.untrusted import Message, Span, Trust, check_spans, untrusted_parts
from serving.refusal import Refusal

LENIENT_INT = TypeAdapter(int)  # like vLLM, it takes "3" and 3.0
MAX_SPANS = 10_000
SPANS_FORM = f'a list of up to {MAX_SPANS} such as {{"message": 1, "start": 40, "end": 900}}'


class RequestFields(BaseModel):
    return_monitor: bool | None = None
    use_beam_search: bool | None = None
    background: bool | None = None
    untrusted_spans: list[Span] | None = Field(default=None, max_length=MAX_SPANS)
    messages: Any = None
    prompt: Any = None
    input: Any = None
    chat_template: Any = None
    chat_template_kwargs: Any = None
    documents: Any = None
    kv_transfer_params: Any = None
    n: Any = None
    sampling_params: Any = None
    stream: Any = None
    structured_outputs: dict | None = None  # vLLM fails on anything else

    def count_sequences(self, path: str) -> int:
        """`n` times the number of prompts. An invalid `n` counts as 1: vLLM will refuse it."""
        nested = self.sampling_params if isinstance(self.sampling_params, dict) else {}
        return count_prompts(vars(self), path) * max(_count(self.n), _count(nested.get("n")))

    def listed(self, path: str) -> tuple[str, Any]:
        """The name and the value of the caller's list of messages. A plain prompt is message 0."""
        name = "input" if path == "/v1/responses" else "messages"
        if path == "/v1/completions" or (path == "/invocations" and self.messages is None):
            name = "prompt"
        value = getattr(self, name)
        return name, [{"role": "user", "content": value}] if isinstance(value, str) else value


def _simplify(name: str) -> str:
    return re.sub("[^a-z]", "", name[:100].lower()).removesuffix("s")


OWN_FIELDS = {"return_monitor", "untrusted_spans", *AttentionFields.model_fields}
BY_SIMPLE_NAME = {_simplify(name): name for name in OWN_FIELDS}


def _count(n: Any) -> int:
    try:
        return max(1, LENIENT_INT.validate_python(n))
    except ValidationError:
        return 1


def end_user(data: dict) -> str | None:
    """The application's id of its user, under either of OpenAI's names or under Anthropic's."""
    metadata = data["metadata"] if isinstance(data.get("metadata"), dict) else {}
    given = data.get("user"), data.get("safety_identifier"), metadata.get("user_id")
    return next((each[:MAX_ID] for each in given if each and isinstance(each, str)), None)


def has_extras(path: str) -> bool:
    """Attention tokens and biases are for chat and completions."""
    return path.endswith("/completions")


def takes_spans(path: str) -> bool:
    return path.endswith(("/completions", "/responses", "/messages", "/scan"))


def read_fields(data: dict, path: str, policy: Policy) -> tuple[RequestFields, AttentionFields]:
    for name in data.keys() - OWN_FIELDS:  # vLLM would silently ignore a misspelt field of ours
        if meant := BY_SIMPLE_NAME.get(_simplify(name)):
            raise Refusal(400, f"Unknown field {name[:100]}: did you mean {meant}?", meant)
    try:
        fields = RequestFields.model_validate(data)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        forms = {"untrusted_spans": SPANS_FORM, "structured_outputs": "an object"}
        form = forms.get(name, "true or false")
        raise Refusal(400, f"{name} must be {form}.", name) from None
    if fields.use_beam_search:
        raise Refusal(400, "Headwatch cannot watch beam search; use n instead.", "use_beam_search")
    attention = read_attention_fields(data)
    if (wanted := attention.wanted) and not has_extras(path):
        raise Refusal(400, f"Only /v1/chat/completions and /v1/completions take {wanted}.", wanted)
    if policy.enforces:
        _refuse_hidden_text(fields, policy)
    return fields, attention


def read_conversations(
    data: dict, fields: RequestFields, path: str, policy: Policy
) -> list[tuple[Trust, list]]:
    """What is untrusted in each of the request's conversations, with its messages."""
    name, messages = fields.listed(path)
    messages = messages if isinstance(messages, list) else []
    try:
        if fields.untrusted_spans is not None:
            _check_spans(fields.untrusted_spans, messages, path)
    except UserError as error:
        raise Refusal(400, f"untrusted_spans: {error}.", "untrusted_spans") from None
    trust = Trust(
        policy.untrusted_roles, fields.untrusted_spans or (), policy.allow_untrusted_spans
    )
    if name == "prompt":  # it has no parts, and perhaps a million token ids
        return [(trust, messages if fields.untrusted_spans else [])]
    try:
        _refuse_marks_in_joined(messages, trust, name)
        system = {*untrusted_parts(data.get("system"), "system")}
        return [
            (replace(trust, parts={*system, *untrusted_parts(each, name)}), each)
            for each in (messages if path.endswith("/batch") else [messages])
            if isinstance(each, list)  # vLLM will refuse anything else
        ]
    except UserError as error:
        raise Refusal(400, f"{error}.", name) from None


def _refuse_marks_in_joined(messages: list, trust: Trust, name: str) -> None:
    """vLLM joins the parts of an `agent_message`, so a mark would be lost or shifted."""
    spanned = {span.message for span in trust.spans}
    for index, item in enumerate(messages):
        joined = isinstance(item, dict) and item.get("type") == "agent_message"
        if joined and (index in spanned or any(untrusted_parts(item, f"{name}[{index}]"))):
            problem = "is an agent_message, in which nothing can be marked as untrusted"
            raise UserError(f"{name}[{index}] {problem}: send it as a user's message")


def _check_spans(spans: list[Span], messages: list[Message], path: str) -> None:
    if not takes_spans(path):
        raise UserError(f"{path} does not take them")
    if not (messages and all(isinstance(message, dict) for message in messages)):
        raise UserError("they need a list of messages, or one `prompt` or `input` as text")
    check_spans(spans, messages)


def _refuse_hidden_text(fields: RequestFields, policy: Policy) -> None:
    """Refuses fields that would show the model text which the rules do not read."""
    if fields.untrusted_spans is not None and not policy.allow_untrusted_spans:
        message = "In enforce mode untrusted_spans needs allow_untrusted_spans in the policy."
        raise Refusal(400, message, "untrusted_spans")
    options = fields.chat_template_kwargs if isinstance(fields.chat_template_kwargs, dict) else {}
    hiding = {
        "chat_template": fields.chat_template,
        "documents": fields.documents,
        "kv_transfer_params": fields.kv_transfer_params,  # which can replace the prompt
        "chat_template_kwargs": not all(map(_is_switch, options.values())),
    }
    for name, present in hiding.items():
        if present:
            message = f"In enforce mode {name} cannot hold text: put that in a message."
            raise Refusal(400, message, name)


def _is_switch(value: Any) -> bool:
    if isinstance(value, str):
        return value.isalnum() and len(value) <= 16  # such as "high"
    return not isinstance(value, list | dict)
