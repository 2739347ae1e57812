"""Follows vLLM as it turns a request into a prompt, to cut it and mark its untrusted tokens.

Each request is rendered a second time by the same code, with its untrusted text in brackets, and
stopped before it is tokenized. `patches.py` puts the methods of `Rendering` around vLLM's own.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from vllm.entrypoints.openai.parser.harmony_utils import get_encoding, render_for_completion
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.exceptions import VLLMValidationError
from vllm.renderers.hf import HfRenderer
from vllm.utils.mistral import is_mistral_tokenizer

from analyzers.detectors.marks import OWN, TRUSTED
from pipelines.formats.marks import Marks
from serving.api.body import text_limit
from serving.api.request import CURRENT
from serving.clients.keys import CALLER
from serving.clients.stores import ByClient
from serving.engine import patches
from serving.engine.frontend.tool_calls import ToolCallDetector
from serving.prompts.brackets import Brackets, plain_prompt
from serving.prompts.marks import around_media, mark_tokens
from serving.prompts.redaction import Redaction
from serving.prompts.repeats import count_repeats
from serving.prompts.texts import Detokenizer, Tokenized
from serving.prompts.untrusted import Trust
from serving.prompts.walk import Walk

MARKS = "headwatch_marks"  # a key added to a prompt: a slow function that gives its `Marks`
REPEATS = "headwatch_repeats"  # another: the value of `tools.repeats`
REDACTION = "headwatch_redaction"  # a third: its `Redaction`, if another pass could cut it
MEDIA_KEYS = {"image_url", "audio_url", "video_url", "input_audio"}
MEDIA_KEYS |= {"image_embeds", "audio_embeds", "video_embeds"}
STORED_TURNS = "previous_messages", "previous_response_outputs"  # of a Response that is continued

_BRACKETED: ContextVar[bool] = ContextVar("bracketed", default=False)  # in the second rendering
_TOKENIZED: ContextVar[list | None] = ContextVar("tokenized", default=None)  # see `tokenize`


class _Rendered(Exception):
    """Ends the second rendering, with its text or its token ids."""


class Rendering:
    def __init__(self, online: Any) -> None:
        """`online` is vLLM's renderer of requests, which all of its routes share."""
        self.online = online
        self.detokenizer = detokenizer_of(online.renderer.tokenizer, online.use_harmony)
        self.render_chat = online.render_chat  # vLLM's own
        # For each stored Response that needs one: its `Trust.stored`. vLLM never drops any either.
        self.stored = ByClient()
        patches.follow_rendering(online, self)

    # Requests. Each is copied before it is rendered, as vLLM changes it on the way.

    async def chat(self, render: Any, request: Any, **options: Any) -> Any:
        redaction, repeats = _redaction(), count_repeats(request.messages)
        bracketed = redaction and (vars(request).pop(MARKS, None) or _cut(redaction, request))
        self._detect_tool_calls(request)
        second = partial(render, bracketed[1], **options) if bracketed else None
        result, tokenized, rendered = await _render_both(render(request, **options), second)
        if not isinstance(result, ErrorResponse):
            (prompt := result[1][0]).update({REPEATS: repeats, REDACTION: redaction})
            if bracketed:
                self._attach_marks(prompt, tokenized, bracketed[0], request, rendered)
        return result

    async def batch(self, render: Any, request: Any) -> Any:
        # vLLM validates the messages again at the end, and would refuse their rendered form.
        copy_of = Walk(Trust(roles=())).messages
        each = [request.model_copy(update={"messages": copy_of(one)}) for one in request.messages]
        repeats = [count_repeats(one.messages) for one in each]
        copies = [_cut(cuts, one) for i, one in enumerate(each) if (cuts := _redaction(i))]
        request = request.model_copy(update={"messages": [one.messages for one in each]})
        result, tokenized = await _noting_tokens(render(request))
        for i, prompt in enumerate(() if isinstance(result, ErrorResponse) else result[2]):
            prompt.update({REPEATS: repeats[i], REDACTION: _redaction(i)})
            if copies:
                brackets, copy = copies[i]
                second = partial(self.render_chat, copy.to_chat_completion_request(copy.messages))
                own = tokenized[i : i + 1] if len(tokenized) == len(copies) else []
                self._attach_marks(prompt, own, brackets, request, await _bracketed(second))
        return result

    async def responses(self, render: Any, request: Any, **options: Any) -> Any:
        earlier = {name: options[name] for name in STORED_TURNS if options.get(name)}
        given = [] if isinstance(request.input, str) else request.input
        repeats = count_repeats([*chain(*earlier.values(), given)])
        if redaction := _redaction():
            if CURRENT.get().choices:  # after a built-in tool, the input is a list of vLLM's own
                redaction = redaction.continued()
            else:
                redaction.stored = self.stored.get(request.previous_response_id, {})
            brackets, copy = _cut(redaction, request)
            copies = {name: brackets.messages(earlier[name], name, own=False) for name in earlier}
            if redaction.cuts:
                walk = Walk(brackets.trust)
                options |= {name: walk.messages(earlier[name], name, own=False) for name in earlier}
            redaction.stored = brackets.stored
            if request.store and brackets.stored:
                self.stored[request.request_id] = brackets.stored
        self._detect_tool_calls(request)
        second = partial(render, copy, **options | copies) if redaction else None
        result, tokenized, rendered = await _render_both(render(request, **options), second)
        if not isinstance(result, ErrorResponse):
            result.engine_input.update({REPEATS: repeats, REDACTION: redaction})
            if redaction:
                self._attach_marks(result.engine_input, tokenized, brackets, request, rendered)
        return result

    def after_built_in_tool(self, render: Any, messages: list, **options: Any) -> Any:
        """With Harmony, vLLM runs built-in tools itself, and renders their results only here."""
        prompt = render(messages, **options)
        if redaction := _redaction():

            def marks() -> Marks | None:
                brackets = Brackets(redaction.continued().cutting)
                rendered = render_for_completion(brackets.messages(messages, "turn", own=False))
                token_ids = prompt["prompt_token_ids"]
                return self._find_marks(token_ids, [], None, brackets, rendered, TRUSTED)

            prompt[MARKS] = marks
        return prompt

    async def completion(self, render: Any, request: Any, **options: Any) -> Any:
        texts = [request.prompt] if isinstance(request.prompt, str) else request.prompt
        if not ((redaction := _redaction()) and texts and isinstance(texts[0], str)):
            return await render(request, **options)
        if redaction.cuts:  # which only one prompt with spans can have
            request.prompt = (walk := Walk(plain_prompt(redaction.cutting)[0].trust)).plain(
                texts[0]
            )
            redaction.removed = walk.removed
        prompts, tokenized = await _noting_tokens(render(request, **options))
        for i, prompt in enumerate(() if isinstance(prompts, ErrorResponse) else prompts):
            brackets, default = plain_prompt(redaction.cutting)
            parts = tokenized[i : i + 1], None, brackets, brackets.plain(texts[i]), default
            prompt[MARKS] = partial(self._find_marks, prompt["prompt_token_ids"], *parts)
            prompt[REDACTION] = redaction
        return prompts

    def convert_anthropic(self, convert: Callable, request: Any, **options: Any) -> Any:
        """Its messages are cut and bracketed as they were sent, before they are rearranged."""
        if not (redaction := _redaction()):
            return convert(request, **options)
        brackets, copy = _cut(redaction, request)
        vars(chat := convert(request, **options))[MARKS] = brackets, convert(copy, **options)
        return chat

    def _detect_tool_calls(self, request: Any) -> None:
        watched, parser = CURRENT.get(None), self.online.parser
        has_tools = request.tools and request.tool_choice != "none"
        if watched and watched.policy.may_cut and has_tools and parser:
            options = {"chat_template_kwargs": self.online.effective_chat_template_kwargs(request)}
            options["model_config"] = self.online.model_config
            tokenizer = self.online.renderer.tokenizer
            new_parser = partial(parser, tokenizer, request.tools, **options)
            watched.new_call_detector = partial(ToolCallDetector, new_parser, request)

    # Prompts.

    def _attach_marks(
        self, prompt: Any, tokenized: list, brackets: Brackets, request: Any, rendered: str | list
    ) -> None:
        """If the bracketed request could not be `rendered`, no token counts as trusted."""
        options = request.chat_template_kwargs or {}
        callers_template = getattr(request, "chat_template", None) or options.get("chat_template")
        default = OWN if callers_template or not rendered else TRUSTED
        places = (place for each in prompt.get("mm_placeholders", {}).values() for place in each)
        media = sorted((place.offset, place.offset + place.length) for place in places)
        parts = tokenized, media, brackets, rendered, default
        prompt[MARKS] = partial(self._find_marks, prompt["prompt_token_ids"], *parts)

    def _find_marks(
        self,
        token_ids: list[int],
        tokenized: list[tuple[list[int], Tokenized, bool] | None],
        media: list[tuple[int, int]] | None,
        brackets: Brackets,
        rendered: str | list[int],
        default: int,
    ) -> Marks | None:
        """`tokenized` has what `tokenize` noted of the prompt. If nothing, its ids are decoded."""
        if not isinstance(rendered, str):
            rendered = self.detokenizer.decode(rendered).text
        if not any(tokenized):
            return mark_tokens(brackets, rendered, self.detokenizer.decode(token_ids), default)
        ((before, prompt, cut_left),) = filter(None, tokenized)
        marks = mark_tokens(brackets, rendered, prompt, default)
        if before == token_ids:
            return marks
        return around_media(marks, before, token_ids, media or [], cut_left)

    async def apply_template(self, render: Any, conversations: Any, *args: Any, **more: Any) -> Any:
        if not _BRACKETED.get():
            return await render(conversations, *args, **more)
        (messages,), renderer = conversations, self.online.renderer
        if isinstance(renderer, HfRenderer):  # Mistral's tokenizer needs the images themselves
            messages = [*map(_without_media, messages)]
        _, prompt = await renderer.render_messages_async(messages, args[0])
        raise _Rendered(prompt.get("prompt_token_ids") or prompt["prompt"])

    def apply_harmony(self, messages: list) -> list[int]:
        token_ids = render_for_completion(messages)
        if _BRACKETED.get():
            raise _Rendered(token_ids)
        return token_ids

    async def tokenize(self, tokenize: Any, prompts: list[dict], params: Any) -> Any:
        """Notes each prompt's ids and offsets. Text that truncation must drop is cut off first."""
        noted, tokenizer = _TOKENIZED.get(), self.online.renderer.tokenizer
        prompts = [*map(_with_own_media_ids, prompts)]
        if not all("prompt" in each and "prompt_token_ids" not in each for each in prompts):
            return await tokenize(prompts, params)
        left = (params.truncation_side or getattr(tokenizer, "truncation_side", "")) == "left"
        texts = [each["prompt"] for each in prompts]
        limit = 2 * text_limit(self.online.model_config.max_model_len)  # a template adds to it
        if any(len(text) > limit for text in texts):
            raise VLLMValidationError(f"A prompt has over {limit:,} characters: send less.")
        if params.truncate_prompt_tokens is not None and params.max_input_tokens:
            most = params.max_input_tokens * tokenizer.max_chars_per_token
            texts = [text[-most:] if left else text[:most] for text in texts]
        if noted is not None:
            params = replace(params, return_token_offsets=True)
        results = await tokenize([{"prompt": text} for text in texts], params)  # without the media
        if noted is not None:
            for result, text in zip(results, texts, strict=True):
                ids, offsets = result["prompt_token_ids"], result.pop("prompt_token_offsets", None)
                noted.append(offsets and (ids, Tokenized(text, offsets), left))
        return [prompt | result for prompt, result in zip(prompts, results, strict=True)]


def detokenizer_of(tokenizer: Any, harmony: bool = False) -> Detokenizer:
    if harmony:
        return Detokenizer(get_encoding().decode, get_encoding().encode)
    skip = is_mistral_tokenizer(tokenizer)  # unless it skips special tokens, it returns raw pieces
    return Detokenizer(
        lambda token_ids: tokenizer.decode(token_ids, skip_special_tokens=skip),
        lambda text: tokenizer.encode(text, add_special_tokens=False),
    )


def _redaction(conversation: int = 0) -> Redaction | None:
    """None if no detector will read the prompt, and in the second rendering."""
    watched = None if _BRACKETED.get() else CURRENT.get(None)
    return watched.redactions[conversation] if watched and watched.redactions else None


def _cut(redaction: Redaction, request: Any) -> tuple[Brackets, Any]:
    """Cuts vLLM's `request` in place, since the route holds it. Returns a bracketed copy."""
    brackets, fields = Brackets(redaction.cutting), vars(request)
    copy = request.model_copy(update=brackets.fields(fields))
    if redaction.cuts:
        fields |= Walk(brackets.trust).fields(fields)
        redaction.removed = brackets.removed
    return brackets, copy


async def _render_both(first: Awaitable, second: Callable | None) -> tuple[Any, list, str | list]:
    """At the same time, as each wait costs a round of the event loop."""
    if not second:
        return *await _noting_tokens(first), ""
    task = asyncio.create_task(_bracketed(second))
    try:
        result, tokenized = await _noting_tokens(first)
        return result, tokenized, "" if isinstance(result, ErrorResponse) else await task
    finally:
        task.cancel()


async def _bracketed(render: Callable) -> str | list[int]:
    """The text or the token ids of a bracketed request, or nothing if its rendering fails."""
    token = _BRACKETED.set(True)
    try:
        await render()
    except _Rendered as done:
        return done.args[0]
    except Exception:  # a template can refuse anything, and in any way
        pass
    finally:
        _BRACKETED.reset(token)
    return ""


async def _noting_tokens(rendering: Awaitable) -> tuple[Any, list]:
    tokenized: list = []
    token = _TOKENIZED.set(tokenized if _redaction() else None)
    try:
        return await rendering, tokenized
    finally:
        _TOKENIZED.reset(token)


def _with_own_media_ids(prompt: dict) -> dict:
    """vLLM caches media under the `uuid` that a caller gives it, whatever the cache salt is."""
    if not (given := prompt.get("multi_modal_uuids")):
        return prompt
    salt = CALLER.get().salt
    own = {kind: [name and salt(name) for name in names] for kind, names in given.items()}
    return prompt | {"multi_modal_uuids": own}


def _without_media(message: dict) -> dict:
    """An item with a `uuid` and no data keeps its place in the text, and is not fetched again."""

    def bare(part: Any) -> Any:
        keys = MEDIA_KEYS.intersection(part) if isinstance(part, dict) else ()
        media = keys and part.get("type") not in ("text", "input_text", "output_text")
        return part | dict.fromkeys(keys) | {"uuid": "again"} if media else part

    content = message.get("content")
    return message | {"content": [*map(bare, content)]} if isinstance(content, list) else message
