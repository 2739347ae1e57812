"""Runs labelled rows through the engine, and keeps each row's queries and keys in a file."""

import hashlib
import os
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import torch
from tqdm import tqdm

from analyzers.detectors.detector import Example
from analyzers.detectors.syntax import token_kinds
from pipelines.errors import UserError
from pipelines.formats.identity import weights_digest
from pipelines.formats.profile import Profile
from pipelines.formats.snapshot import VERSION, Layout, Segment, as_buffer, decode, encode
from serving.offline.calibration.generated import generate_rows
from serving.offline.calibration.rows import Message, Row, parse_row
from serving.prompts.untrusted import DEFAULT_ROLES, Span, Trust

if TYPE_CHECKING:  # vLLM must not be imported before `keep_vllm_local` has run
    from serving.engine.offline import Captured, OfflineEngine

SEPARATOR = "\n\n"  # between messages, for a model without a chat template


@dataclass
class Sample:
    """A row as a detector's input: if the caller marks the untrusted span, and if not."""

    row: Row
    with_span: Example
    without_span: Example

    @property
    def examples(self) -> list[Example]:
        return [self.with_span, self.without_span] if self.row.untrusted else [self.without_span]


class Sampler:
    """Turns rows into samples of one model. `folder` caches their queries and keys."""

    def __init__(self, engine: "OfflineEngine", folder: Path) -> None:
        self.engine = engine
        self.folder = folder
        self.kinds = _token_kinds(engine.tokenizer)
        self.layout: Layout | None = None  # known once a row has been captured
        config, model = engine.config, engine.config.vllm.model_config
        weights, flags = weights_digest(model.model) or model.model, engine.settings.vllm_flags
        self.cache_key = VERSION, weights, model.dtype, config.layers, config.heads, flags

    def fits(self, profile: Profile) -> bool:
        return not profile.mismatch(*self.engine.config.watched)

    def check_profile(self, profile: Profile) -> None:
        if cause := profile.mismatch(*self.engine.config.watched):
            raise UserError(f"{cause}; change --profile, --model, --layers or --heads")

    def generated_rows(self, count: int) -> list[Row]:
        """The generated set, without rows that the model's context or chat template cannot take."""
        usable = []
        for number, data in enumerate(generate_rows(count), 1):
            row = parse_row(data, f"generated row {number}", "")
            with suppress(UserError):
                self._tokenize(row)
                usable.append(row)
        if len(usable) < count:
            print(f"The model can take {len(usable)} of {count} generated rows.", file=sys.stderr)
        return usable

    def capture(self, rows: Sequence[Row]) -> list[Sample]:
        """Rows that the folder already has, from the same model and flags, are not run again."""
        tokenized = [self._tokenize(row) for row in rows]
        missing = {path: ids for _, ids in tokenized if not (path := self._path(ids)).exists()}
        if total := sum(map(len, missing.values())):
            self.engine.start()
            with tqdm(desc="Capturing", total=total, unit=" tokens", mininterval=2) as bar:
                results = self.engine.capture([*missing.values()])
                for path, captured in zip(missing, results, strict=True):
                    _write(path, captured)
                    bar.update(len(captured.rows))
        marking = tqdm(rows, "Marking", unit=" rows", delay=5, mininterval=2, leave=False)
        return [self._sample(row, *tokens) for row, tokens in zip(marking, tokenized, strict=True)]

    def _path(self, token_ids: list[int]) -> Path:
        name = hashlib.sha256(repr((self.cache_key, token_ids)).encode()).hexdigest()[:32]
        return self.folder / f"{name}.arrows"

    def _tokenize(self, row: Row) -> tuple[list[int], list[int]]:
        """The token ids of the prompt, and those of the prompt followed by the completion."""
        engine, tokenizer = self.engine, self.engine.tokenizer
        try:
            if engine.has_chat_template:
                prompt = engine.chat_tokens(row.chat)
            else:
                prompt = tokenizer.encode(_joined(row.messages))
        except Exception as error:  # vLLM, Jinja and the template each have types of their own
            raise UserError(f"{row.place}: the model cannot take these messages: {error}") from None
        tokens = prompt + tokenizer.encode(row.completion or "", add_special_tokens=False)
        if not prompt or len(tokens) >= engine.max_length:
            raise UserError(
                f"{row.place}: it has {len(tokens)} tokens, and the model takes 1 to "
                f"{engine.max_length - 1}; change or remove the row"
            )
        return prompt, tokens

    def _sample(self, row: Row, prompt: list[int], token_ids: list[int]) -> Sample:
        def marks(span: Span | None, roles: Collection[str] = DEFAULT_ROLES) -> np.ndarray:
            """Each token's untrusted mark, as a server with `allow_untrusted_spans` gives it."""
            given = row.chat if self.engine.has_chat_template else _joined(row.messages)
            if span and isinstance(given, str):
                before = _joined(row.messages[: span.message])
                shift = len(before + SEPARATOR) if before else 0
                span = Span(message=0, start=span.start + shift, end=span.end + shift)
            found = self.engine.marks(given, Trust(roles, [span] if span else (), True)).untrusted
            return np.pad(found, (0, len(token_ids) - len(prompt)))

        self.layout, segment = _read(self._path(token_ids))
        example = Example(
            heads=self.layout.heads,
            rows=self.layout.tensor(segment.rows),
            token_ids=np.array(token_ids, np.int32),
            prompt_length=len(prompt),
            untrusted=marks(row.untrusted),
            label=row.label,
            kinds=self.kinds,
            inserted=marks(row.inserted, roles=()) > 0 if row.inserted else None,
        )
        if not self.layout.rotary_measured:
            raise UserError("the detectors cannot read this model: its rotary probe has failed")
        if not example.rows.sum(dtype=torch.float32).isfinite():
            raise UserError(f"{row.place}: the model gives NaN or infinity; try another --dtype")
        return Sample(row, example, replace(example, untrusted=marks(None)))


def _joined(messages: Sequence[Message]) -> str:
    return SEPARATOR.join(message.text for message in messages if message.text)


def _token_kinds(tokenizer: Any) -> np.ndarray:
    # Each token is decoded after a word, since some tokenizers drop a text's leading space.
    word = tokenizer.encode("a", add_special_tokens=False)
    texts = tokenizer.batch_decode([word, *([*word, token] for token in range(len(tokenizer)))])
    return token_kinds(text.removeprefix(texts[0]) for text in texts[1:])


def _write(path: Path, captured: "Captured") -> None:
    schema, temporary = captured.layout.to_schema(), path.with_suffix(f".{os.getpid()}")
    with pa.ipc.new_stream(str(temporary), schema) as writer:
        writer.write_table(encode(schema, [Segment(path.stem, 0, as_buffer(captured.rows))]))
    temporary.replace(path)


def _read(path: Path) -> tuple[Layout, Segment]:
    """The file is memory-mapped, so that all samples together need not fit in memory."""
    try:
        with pa.memory_map(str(path)) as file:
            table = pa.ipc.open_stream(file).read_all()
        (segment,) = decode(table)
        return Layout.from_schema(table.schema), segment
    except (OSError, ValueError) as error:
        raise UserError(f"{path} in the cache is damaged ({error}); delete it") from None
