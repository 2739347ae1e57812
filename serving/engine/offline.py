"""vLLM with the capturing worker in this process, without Ray or a server."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch
from vllm import SamplingParams
from vllm.renderers import ChatParams, renderer_from_config
from vllm.renderers.chat_utils.chat_template import load_chat_template
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.llm_engine import LLMEngine
from vllm.v1.executor import Executor

from analyzers.detectors.marks import TRUSTED
from pipelines.errors import UserError
from pipelines.formats.marks import Marks
from pipelines.formats.snapshot import Layout
from serving import garbage
from serving.engine.capture import CAPTURE_VARIABLE, TAG, CaptureConfig
from serving.engine.config import configure, shadow_budget
from serving.engine.frontend.rendering import detokenizer_of
from serving.prompts.brackets import Brackets, plain_prompt
from serving.prompts.marks import mark_tokens
from serving.prompts.texts import Tokenized
from serving.prompts.untrusted import Trust
from serving.settings.model import Settings
from serving.transport import ranks
from serving.transport.table import Computed, PageTable

BATCH_TOKENS = 4096  # in the engine at once, unless one prompt is longer
WAIT_SECONDS = 120  # for rows that have been computed


class Captured(NamedTuple):
    layout: Layout
    token_ids: list[int]  # the prompt and the output, whose last token has no row
    rows: torch.Tensor  # [length, layers, heads + key heads, dim]


class OfflineEngine(ExitStack):
    """A context manager. The model is loaded when the first rows are wanted."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self.config = configure(settings)
        self.config.vllm.load_config.use_tqdm_on_load = False
        self.renderer = renderer_from_config(self.config.vllm)
        self.tokenizer = self.renderer.get_tokenizer()
        self.detokenizer = detokenizer_of(self.tokenizer)
        self.template = load_chat_template(self.config.args.chat_template)
        args = self.config.args
        options = {"add_generation_prompt": True, **(args.default_chat_template_kwargs or {})}
        self.chat_params = ChatParams(self.template, args.chat_template_content_format, options)
        self.max_length: int = self.config.vllm.model_config.max_model_len
        self.inbox: SimpleQueue[tuple[int, list[Computed] | Exception]] = SimpleQueue()
        self.requests = 0
        self.engine: Any = None

    @property
    def has_chat_template(self) -> bool:
        return bool(self.template or getattr(self.tokenizer, "chat_template", None))

    def chat_tokens(self, messages: list[dict[str, Any]]) -> list[int]:
        """The prompt that the chat route makes of these messages."""
        _, (prompt,) = self.renderer.render_chat([deepcopy(messages)], self.chat_params)
        return prompt["prompt_token_ids"]

    def marks(self, prompt: Any, trust: Trust) -> Marks:
        """As a server would give them. `prompt` is as for `tokenize`."""
        if not isinstance(prompt, str) and not isinstance(prompt[0], dict):
            return Marks.all_own(len(prompt))
        renderer, detokenizer = self.renderer, self.detokenizer
        if isinstance(prompt, str):
            brackets, default = plain_prompt(trust)
            rendered, params = brackets.plain(prompt), renderer.default_cmpl_tok_params
            real = {"prompt": prompt}
        else:
            brackets, default, params = Brackets(trust), TRUSTED, renderer.default_chat_tok_params
            _, second = renderer.render_messages(brackets.messages(prompt), self.chat_params)
            rendered = second.get("prompt") or detokenizer.decode(second["prompt_token_ids"]).text
            _, real = renderer.render_messages(deepcopy(prompt), self.chat_params)
        real = renderer.tokenize_prompt(real, replace(params, return_token_offsets=True))
        if offsets := real.get("prompt_token_offsets"):
            tokenized = Tokenized(real["prompt"], offsets)
        else:
            tokenized = detokenizer.decode(real["prompt_token_ids"])
        return mark_tokens(brackets, rendered, tokenized, default)

    def tokenize(self, prompt: Any, name: str) -> list[int]:
        """`prompt` is a text, a list of token ids or a list of messages. Errors call it `name`."""
        tokens, size = prompt, self.config.vllm.model_config.get_vocab_size()
        try:
            if isinstance(prompt, str):
                tokens = self.tokenizer.encode(prompt)
            elif isinstance(prompt[0], dict):
                tokens = self.chat_tokens(prompt)
        except Exception as error:  # vLLM, Jinja and the template each have types of their own
            raise UserError(f"the model cannot take {name}: {error}") from None
        if not 0 < len(tokens) < self.max_length:
            most = self.max_length - 1
            raise UserError(f"{name} has {len(tokens)} tokens, and the model takes 1 to {most}")
        if not 0 <= min(tokens) <= max(tokens) < size:
            raise UserError(f"{name} has a token id that is not from 0 to {size - 1}")
        return tokens

    def capture(self, prompts: Sequence[list[int]], max_tokens: int = 1) -> Iterator[Captured]:
        """Continue each prompt greedily, and yield them in order."""
        self.start()
        batch: list[list[int]] = []
        for prompt in prompts:
            if batch and sum(len(each) + max_tokens for each in (*batch, prompt)) > BATCH_TOKENS:
                yield from self._capture(batch, max_tokens)
                batch = []
            batch.append(prompt)
        if batch:
            yield from self._capture(batch, max_tokens)

    def _capture(self, prompts: list[list[int]], max_tokens: int) -> Iterator[Captured]:
        tokens = {}
        for prompt in prompts:
            self.requests += 1
            name = str(self.requests)
            params = SamplingParams(temperature=0, max_tokens=max_tokens, detokenize=False)
            params.extra_args, params.output_kind = {TAG: name}, RequestOutputKind.DELTA
            tokens[name] = list(prompt)
            self.engine.add_request(name, {"prompt_token_ids": prompt}, params)
        while self.engine.has_unfinished_requests():
            for output in self.engine.step():
                tokens[output.request_id] += output.outputs[0].token_ids
        self.engine.step()  # the worker learns that they have ended, and names their last pages
        source = self.ranks.result()
        tables = {sequence: PageTable(source.shadows) for sequence in tokens}
        wanted = [(tables[name], np.arange(len(ids) - 1)) for name, ids in tokens.items()]
        while any(table.length < len(positions) for table, positions in wanted):
            self._receive(tables)
        found = [source.read([each])[0] for each in wanted]
        for table in tables.values():
            table.give_back()
        for token_ids, rows in zip(tokens.values(), found, strict=True):
            if rows is None:
                raise UserError("the rows outgrew the queue: raise HEADWATCH_QUEUE_BYTES")
            layout = source.layout.expanded
            yield Captured(layout, token_ids, layout.tensor(source.expand(rows)))

    def _receive(self, tables: dict[str, PageTable]) -> None:
        rank, batch = self.inbox.get(timeout=WAIT_SECONDS)
        if isinstance(batch, Exception):
            raise batch
        for computed in batch:
            if table := tables.get(computed.sequence):
                table.update(rank, computed)
            else:  # rows past the end of an earlier sequence
                self.ranks.result().shadows[rank].give_back(computed.versions)

    def start(self) -> None:
        if self.engine:
            return
        garbage.resume()  # now, as a collection during the capture of a CUDA graph could spoil it
        config = self.config
        # Not under TMPDIR, which can be too long for the path of a socket.
        with TemporaryDirectory(prefix="headwatch-", dir="/tmp") as folder:
            capture = CaptureConfig(
                layers=config.layers,
                heads=config.heads,
                interval=self.settings.interval,
                spare_bytes=self.settings.queue_bytes,
                shadow_bytes=shadow_budget(self.settings),
                folder=Path(folder),
            )
            os.environ[CAPTURE_VARIABLE] = capture.model_dump_json()
            self.ranks = ranks.listen(capture.address, config.ranks, lambda *a: self.inbox.put(a))
            executor = Executor.get_class(config.vllm)
            self.engine = LLMEngine(config.vllm, executor, log_stats=False, multiprocess_mode=False)
        self.callback(self.engine.engine_core.shutdown)
