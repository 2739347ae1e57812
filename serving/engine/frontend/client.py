"""The engine as vLLM's routes see it. Every sequence that they generate passes through here."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from vllm.exceptions import VLLMClientError, VLLMValidationError
from vllm.renderers.inputs.preprocess import extract_prompt_components
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.exceptions import EngineGenerateError
from vllm.v1.engine.output_processor import RequestOutputCollector

from analyzers.attention_tokens import Bias
from pipelines.formats.entries import Entry
from pipelines.formats.marks import Marks
from pipelines.policy.report import Subject
from serving.api.request import CURRENT, WatchedRequest
from serving.engine.capture import BIASES, PATIENCE, TAG
from serving.engine.frontend.collector import taking_outputs
from serving.engine.frontend.hold import OutputHold
from serving.engine.frontend.rendering import MARKS, REDACTION, REPEATS, detokenizer_of
from serving.engine.frontend.validation import check_sampling
from serving.prompts.texts import OutputText
from serving.relay.attention_log import AttentionLog, Tags
from serving.relay.relay import Relay
from serving.relay.sequence import Sequence


class Abandoned(Exception):
    """The client has disconnected. vLLM leaves its route running, with nobody to take an error."""


@dataclass(eq=False, repr=False)
class WatchedEngine:
    engine: Any  # vLLM's AsyncLLM
    relay: Relay
    interval: int
    think_tags: Tags
    on_entry: Callable[[Subject, Entry], None]

    def __post_init__(self) -> None:
        tokenizer = self.engine.renderer.tokenizer
        self.detokenizer = detokenizer_of(tokenizer) if tokenizer else None

    def __getattr__(self, name: str) -> Any:
        if name in ("encode", "add_request"):
            raise VLLMValidationError("Headwatch cannot watch this kind of request.")
        return getattr(self.engine, name)

    def generate(
        self, prompt: Any, sampling_params: Any, request_id: str, **options: Any
    ) -> AsyncIterator[Any]:
        """Not a generator itself, so that choices are numbered in the order of the calls."""
        check_sampling(sampling_params, self.engine.model_config.max_model_len)
        request = CURRENT.get()
        tokens = prompt.get("prompt_token_ids") or ()
        subjects = request.add_choices(sampling_params.n, request_id, prompt.get(REDACTION), tokens)
        request.exchange.note_sampling(sampling_params)
        return self._generate(request, subjects, prompt, sampling_params, request_id, options)

    async def _generate(
        self,
        request: WatchedRequest,
        subjects: list[Subject],
        prompt: Any,
        sampling: Any,
        request_id: str,
        options: dict[str, Any],
    ) -> AsyncIterator[Any]:
        tokenizer, get_marks = self.engine.renderer.tokenizer, prompt.pop(MARKS, None)
        repeats, redaction = prompt.pop(REPEATS, None), prompt.pop(REDACTION, None)
        entry_options, biases, steerable = request.attention
        tokens = extract_prompt_components(self.engine.model_config, prompt).token_ids
        lora, media = options.get("lora_request"), any(prompt.get("mm_placeholders", {}).values())
        # M-RoPE shifts positions after an image, so the detectors would undo a wrong rotation.
        readable = bool(
            request.redactions and not (lora or (media and self.engine.model_config.uses_mrope))
        )
        if readable:  # the engine starts meanwhile, as a long prompt's marks take a while
            find = get_marks or partial(Marks.all_own, len(tokens))
            marking = asyncio.create_task(asyncio.to_thread(find))
            readable = not media or await marking is not None  # only media can hide them
        if lora:  # the profile was fitted to the model without this adapter
            subjects = [replace(each, model=lora.lora_name) for each in subjects]
            subjects = [each.without_profile("profile_mismatch") for each in subjects]
        elif request.redactions and not readable:
            subjects = [each.without_profile("unreadable") for each in subjects]
        if request.abandoned:
            raise asyncio.CancelledError
        request.input_tokens += len(tokens)
        request.exchange.account.spend(len(tokens) if request.passes == 1 else 0)
        if salt := request.exchange.caller.salt(prompt.get("cache_salt")):
            prompt = prompt | {"cache_salt": salt}

        def decode(token_ids: list[int]) -> str:
            if not (tokenizer and sampling.detokenize):
                return ""
            return tokenizer.decode(token_ids, skip_special_tokens=sampling.skip_special_tokens)

        choices = Choices(request, subjects, sampling.output_kind, request_id)
        # Each choice is a request of its own to the engine, so that it can be stopped alone.
        for index, subject in enumerate(subjects):
            sequence = Sequence(
                subject, request.policy, tokens, self.interval, self._grain(request, media)
            )
            sequence.tool_repeats = repeats
            if self.detokenizer:
                sequence.text = OutputText(self.detokenizer, sequence.tokens, len(tokens))
            if entry_options:
                on_entry = partial(self.on_entry, subject)
                sequence.attention = AttentionLog(
                    entry_options, sequence.tokens, self.think_tags, on_entry
                )
            sequence.biases = [bias._replace(start=len(tokens)) for bias in biases]
            # Unsalted, blocks computed with biases would be reused by prompts with the same tokens.
            salted = prompt | {"cache_salt": subject.sequence} if steerable else prompt
            sequence.steer = partial(self._steer, sequence)
            request.add_sequence(sequence, redaction)
            request.verdicts[subject.choice] = self.relay.watch(
                sequence, marking if readable else None
            )
            params = _one_choice(sampling, index, subject)
            params.extra_args[BIASES] = steerable and (subject.sequence, [*sequence.biases])
            # Every verdict waits with those rows, and must still come in time.
            params.extra_args[PATIENCE] = request.policy.timeout_seconds / 2
            source = self.engine.generate(salted, params, request_id, **options)
            calls = request.new_call_detector(tokens, decode) if request.new_call_detector else None
            hold = OutputHold(sequence, decode, partial(choices.put, index), calls)
            # The route does not read the engine itself, so a slow client holds up no analysis.
            choices.start(asyncio.create_task(self._read(source, hold)), sequence)
        try:
            finished = False
            while not finished:
                output = await choices.ready.get()
                finished = output.finished
                yield output
        except Abandoned:
            raise asyncio.CancelledError from None
        finally:
            choices.stop()

    def _grain(self, request: WatchedRequest, media: bool) -> int:
        """See `Sequence.grain`. Equal tokens can stand for different media within a last block."""
        if (
            request.attention.steerable
            or not self.engine.vllm_config.cache_config.enable_prefix_caching
        ):
            return 0  # no other prompt will have its pages
        return self.relay.analyzers.ranks.block_size if media else 1

    async def _read(self, source: Any, hold: OutputHold) -> None:
        def take(output: Any) -> None:
            (choice,) = output.outputs
            if choice.finish_reason in ("abort", "error"):
                hold.sequence.fail("cancelled")
            elif not hold.sequence.blocked:
                self.relay.take_tokens(hold.sequence, choice.token_ids, output.finished)
            hold.put(output)

        try:
            with taking_outputs(take):
                async with aclosing(source):
                    async for output in source:
                        take(output)
        except EngineGenerateError as error:
            # If a request cannot even be sent to the engine, vLLM would answer with an empty 500.
            mistake = isinstance(error.__cause__, ValueError | TypeError | OverflowError)
            if mistake and not (hold.sequence.step or self.engine.errored):
                cause = f"The engine cannot take this request: {error.__cause__}"
                raise VLLMValidationError(cause) from None
            raise

    async def _steer(self, sequence: Sequence, biases: list[Bias]) -> bool:
        arguments = sequence.subject.sequence, biases
        start, *_ = await self.engine.collective_rpc("add_biases", args=arguments)
        if start is not None:
            sequence.biases += [bias._replace(start=start) for bias in biases]
        return start is not None


class Choices:
    """Joins the choices of one prompt into the outputs that vLLM would give for all of them."""

    def __init__(
        self, request: WatchedRequest, subjects: list[Subject], kind: Any, request_id: str
    ) -> None:
        self.request = request
        self.numbers = [subject.choice for subject in subjects]  # as the whole request counts them
        self.unfinished = len(subjects)
        self.final_only = kind == RequestOutputKind.FINAL_ONLY
        # vLLM's collectors merge the deltas that are put into them. The route reads from `ready`.
        self.merged = RequestOutputCollector(RequestOutputKind.DELTA, request_id)
        self.ready = RequestOutputCollector(RequestOutputKind.DELTA, request_id)

    def start(self, reader: asyncio.Task, sequence: Sequence) -> None:
        self.request.generations[sequence.subject.choice] = reader
        reader.add_done_callback(partial(self._end, sequence))

    def put(self, index: int, output: Any) -> None:
        (choice,) = output.outputs
        choice.index = index
        if choice.finish_reason:
            self.unfinished -= 1
            self.request.finish_reasons[self.numbers[index]] = choice.finish_reason
        if choice.finish_reason == "content_filter":
            self._stop(self.numbers[index])
            self.request.blocked = True
            # vLLM marks a Response incomplete only for "length". `responses.py` mends the reason.
            if self.request.exchange.path.endswith("/v1/responses"):
                choice.finish_reason = "length"
        output.finished = not self.unfinished
        if not self.final_only:
            return self.ready.put(output)
        self.merged.put(output)
        if not self.unfinished:
            output = self.merged.get_nowait()
            output.outputs.sort(key=lambda choice: choice.index)
            self.ready.put(output)

    def stop(self) -> None:
        for number in self.numbers:
            self._stop(number)

    def _stop(self, number: int) -> None:
        if reader := self.request.generations.get(number):  # a route can outlast its request
            reader.cancel()

    def _end(self, sequence: Sequence, reader: asyncio.Task) -> None:
        """The reader has ended, so a sequence that is not finished by now never will be."""
        self.request.exchange.account.spend(0 if sequence.superseded else sequence.step)
        error = None if reader.cancelled() else reader.exception()
        if error:
            self.ready.put(error)
        if not sequence.finished:
            sequence.refused = isinstance(error, VLLMClientError) and not sequence.step
            sequence.fail("cancelled")
        if reader.cancelled() and sequence.subject.choice not in self.request.finish_reasons:
            self.ready.put(Abandoned())


def _one_choice(sampling: Any, index: int, subject: Subject) -> Any:
    params = copy(sampling)
    params.n = 1
    if sampling.seed is not None:  # as in vLLM, but wrapped, as over 64 bits crash its engine
        params.seed = (sampling.seed + index + 2**63) % 2**64 - 2**63
    params.output_kind = RequestOutputKind.DELTA  # windows must end while the sequence runs
    params.extra_args = {**(sampling.extra_args or {}), TAG: subject.sequence}
    return params
