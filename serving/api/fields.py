"""What Headwatch reads of a generating request's body. The rest is vLLM's to judge."""

import re
from typing import Any

from pydantic import BaseModel, Field, PrivateAttr, TypeAdapter, ValidationError

from pipelines.errors import UserError
from pipelines.policy.rules import Policy
from serving.api.body import count_prompts
from serving.attention.options import AttentionFields, read_attention_fields
from serving.prompts.untrusted import Message, Span, check_spans
from serving.refusal import Refusal

WHOLE = TypeAdapter(int)  # as lenient as vLLM, which takes "3" and 3.0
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
    _attention: AttentionFields = PrivateAttr()
    _prompts: int = PrivateAttr(1)

    @property
    def attention(self) -> AttentionFields:
        return self._attention

    @property
    def sequences(self) -> int:
        """How many it asks for. Where that is not clear, vLLM refuses the request."""
        nested = self.sampling_params if isinstance(self.sampling_params, dict) else {}
        return self._prompts * max(_whole(self.n), _whole(nested.get("n")))

    @property
    def spannable(self) -> list[Message]:
        """The messages that spans point into. A plain prompt is message 0."""
        if isinstance(self.prompt, str) and self.messages is None:
            return [{"role": "user", "content": self.prompt}]
        if isinstance(self.messages, list) and all(isinstance(m, dict) for m in self.messages):
            return self.messages
        raise UserError("they need `messages`, or one `prompt` as text")


def _fold(name: str) -> str:
    return re.sub("[^a-z]", "", name[:100].lower()).removesuffix("s")


OURS = {"return_monitor", "untrusted_spans", *AttentionFields.model_fields}
OURS_FOLDED = {_fold(name): name for name in OURS}


def _whole(n: Any) -> int:
    try:
        return max(1, WHOLE.validate_python(n))
    except ValidationError:
        return 1


def has_extras(path: str) -> bool:
    """Untrusted spans, attention tokens and biases are for chat and completions."""
    return path.endswith("/completions")


def read_fields(data: dict[str, Any], path: str, policy: Policy) -> RequestFields:
    for name in data.keys() - OURS:  # vLLM would pass over it without a word
        if meant := OURS_FOLDED.get(_fold(name)):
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
    fields._attention, fields._prompts = read_attention_fields(data), count_prompts(data, path)
    if (wanted := fields.attention.wanted) and not has_extras(path):
        raise Refusal(400, f"Only /v1/chat/completions and /v1/completions take {wanted}.", wanted)
    if policy.enforces:
        _refuse_hiding(fields, policy)
    if fields.untrusted_spans is not None:
        try:
            if not has_extras(path):
                raise UserError("only /v1/chat/completions and /v1/completions take them")
            check_spans(fields.untrusted_spans, fields.spannable)
        except UserError as error:
            raise Refusal(400, f"untrusted_spans: {error}.", "untrusted_spans") from None
    return fields


def _refuse_hiding(fields: RequestFields, policy: Policy) -> None:
    """Fields that would put text before the model where the rules do not look."""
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
