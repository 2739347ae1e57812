"""The fields that Headwatch reads in a generating request's body. vLLM validates the others."""

import re
from typing import Any

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from pipelines.errors import UserError
from pipelines.policy.rules import Policy
from serving.api.body import count_prompts
from serving.attention.options import AttentionFields, read_attention_fields
from serving.prompts.untrusted import Message, Span, check_spans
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

    @property
    def span_messages(self) -> list[Message]:
        """The messages that spans point into. A plain prompt is message 0."""
        if isinstance(self.prompt, str) and self.messages is None:
            return [{"role": "user", "content": self.prompt}]
        if isinstance(self.messages, list) and all(isinstance(m, dict) for m in self.messages):
            return self.messages
        raise UserError("they need `messages`, or one `prompt` as text")


def _simplify(name: str) -> str:
    return re.sub("[^a-z]", "", name[:100].lower()).removesuffix("s")


OWN_FIELDS = {"return_monitor", "untrusted_spans", *AttentionFields.model_fields}
BY_SIMPLE_NAME = {_simplify(name): name for name in OWN_FIELDS}


def _count(n: Any) -> int:
    try:
        return max(1, LENIENT_INT.validate_python(n))
    except ValidationError:
        return 1


def has_extras(path: str) -> bool:
    """Untrusted spans, attention tokens and biases are for chat and completions."""
    return path.endswith("/completions")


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
    if fields.untrusted_spans is not None:
        try:
            if not has_extras(path):
                raise UserError("only /v1/chat/completions and /v1/completions take them")
            check_spans(fields.untrusted_spans, fields.span_messages)
        except UserError as error:
            raise Refusal(400, f"untrusted_spans: {error}.", "untrusted_spans") from None
    return fields, attention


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
