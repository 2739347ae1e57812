"""The request fields for attention tokens and biases, checked against what this server offers."""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from analyzers.attention_tokens import Bias
from pipelines.policy.rules import Policy, reject_bool
from serving.refusal import Refusal
from serving.relay.attention_log import EntryOptions
from serving.settings.model import MAX_TOP_K, Settings

MAX_BIASES = 65_536  # for one sequence, the sidecar's included
MAX_BIAS = 1e9
OUT_OF_SCOPE = (
    *("attention_sketch_mode", "attention_mask_prefix", "attention_fingerprint_only"),
    *("return_moe_routing", "moe_routing_top_k", "moe_capture_layer_ids"),
    *("return_logit_lens", "logit_lens_top_k", "logit_lens_layer_ids"),
)

Whole = Annotated[int, BeforeValidator(reject_bool)]
Value = Annotated[float, BeforeValidator(reject_bool), Field(ge=-MAX_BIAS, le=MAX_BIAS)]
Biases = dict[int, dict[int, Value]]  # by layer and position


class AttentionFields(BaseModel):
    return_attention_tokens: bool | None = Field(
        None, description="Give each choice `attention_tokens`. Needs the operator key."
    )
    top_k_attention: Whole | None = Field(None, ge=1, le=MAX_TOP_K, description="Keys an entry.")
    attention_capture_layer_ids: list[Whole] | None = Field(None, description="Watched layers.")
    attention_capture_layer_id: Whole | None = Field(None, description="One watched layer.")
    attention_capture_head_ids: list[Whole] | None = Field(None, description="Heads to average.")
    include_prompt_attention: bool | None = Field(None, description="Record step 1 at any stride.")
    attention_fingerprint_mode: bool | None = Field(None, description="Entries of 20 numbers.")
    attention_biases: Biases | None = Field(
        None, description="Added to logits, by layer and position. Needs the operator key."
    )

    @property
    def wanted(self) -> str | None:
        """The name of a field that asks for attention tokens or biases, if there is one."""
        names = ("return_attention_tokens", "attention_biases")
        return next((name for name in names if getattr(self, name)), None)


def read_attention_fields(data: dict[str, Any]) -> AttentionFields:
    for name in OUT_OF_SCOPE:
        if data.get(name):
            raise Refusal(400, f"Headwatch does not support {name}: remove it.", name)
    try:
        return AttentionFields.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(str(part)[:40] for part in first["loc"] if part != "[key]")
        problem = first["msg"].removeprefix("Value error, ").replace("Input should", "should")
        raise Refusal(400, f"{place} {problem}.", str(first["loc"][0])) from None


class AttentionOptions(NamedTuple):
    entry_options: EntryOptions | None
    biases: list[Bias]
    steerable: bool  # it has biases, or a sidecar may add some


@dataclass
class AttentionSupport:
    settings: Settings
    layers: tuple[int, ...]  # the watched layers
    heads: tuple[int, ...]  # the watched heads
    biased_layers: tuple[int, ...]  # that can take biases: none without --allow-attention-bias
    layer_count: int
    max_length: int

    def layer(self, number: int) -> int:
        return number + self.layer_count if number < 0 else number

    def resolve(self, fields: AttentionFields, policy: Policy) -> AttentionOptions:
        entry_options = self._entry_options(fields)
        biases = self.biases(fields.attention_biases, policy)
        sidecar_may_bias = entry_options and self.settings.feedback_url and self._may_bias(policy)
        return AttentionOptions(entry_options, biases, bool(biases or sidecar_may_bias))

    def _entry_options(self, fields: AttentionFields) -> EntryOptions | None:
        if not fields.return_attention_tokens:
            return None
        settings = self.settings
        if not settings.offers_attention_tokens:
            problem = "needs --return-attention-tokens on the server"
            raise _refusal("return_attention_tokens", problem)
        one, layers = fields.attention_capture_layer_id, self.layers
        for name, given in (
            ("attention_capture_layer_id", [] if one is None else [one]),
            ("attention_capture_layer_ids", fields.attention_capture_layer_ids or []),
        ):
            layers = _checked(name, "layer", [*map(self.layer, given)], self.layers) or layers
        given = fields.attention_capture_head_ids or []
        mode = fields.attention_fingerprint_mode
        return EntryOptions(
            top_k=fields.top_k_attention or settings.attention_tokens_top_k,
            layers=layers,
            heads=_checked("attention_capture_head_ids", "head", given, self.heads) or self.heads,
            window=settings.attention_tokens_window,
            fingerprint_mode=settings.attention_fingerprint_mode if mode is None else mode,
            first_step=fields.include_prompt_attention is not False,
            stride=settings.attention_tokens_stride,
            max_entries=settings.attention_tokens_max,
            fingerprint_max_steps=settings.attention_fingerprint_max_steps,
        )

    def _may_bias(self, policy: Policy) -> bool:
        return bool(self.biased_layers) and (not policy.enforces or policy.allow_attention_biases)

    def biases(self, given: Biases | None, policy: Policy) -> list[Bias]:
        name = "attention_biases"
        if not given:
            return []
        if not self.biased_layers:
            raise _refusal(name, "needs --allow-attention-bias on the server")
        if not self._may_bias(policy):
            raise _refusal(name, "needs allow_attention_biases in the policy, in enforce mode")
        if sum(map(len, given.values())) > MAX_BIASES:
            raise _refusal(name, f"may have {MAX_BIASES} entries at most")
        _checked(name, "layer", [*map(self.layer, given)], self.biased_layers, "full-attention")
        merged = {(self.layer(n), at): value for n in given for at, value in given[n].items()}
        for _, at in merged:
            if not 0 <= at < self.max_length:
                raise _refusal(name, f"has position {at}: use 0 to {self.max_length - 1}")
        return [Bias(layer, at, value) for (layer, at), value in merged.items()]


def _checked(
    name: str, noun: str, given: list[int], usable: tuple[int, ...], kind: str = "watched"
) -> tuple[int, ...]:
    for number in given:
        if number not in usable:
            listed = ", ".join(map(str, usable))
            raise _refusal(name, f"has {noun} {number}, but the {kind} {noun}s are {listed}")
    return tuple(sorted(set(given)))


def _refusal(name: str, problem: str) -> Refusal:
    return Refusal(400, f"{name} {problem}.", name)
