"""Where attention tokens go in a response, and the tokens' texts to label them with."""

import asyncio
from dataclasses import dataclass
from typing import Any

import orjson
from pydantic import TypeAdapter

from serving.prompts.texts import token_texts
from serving.relay.sequence import Sequence

TOKEN_IDS = TypeAdapter(list[int])


@dataclass
class EntryWriter:
    """Adds each choice's `attention_tokens` to one response. Both dicts are keyed by choice."""

    sequences: dict[int, Sequence]
    verdicts: dict[int, asyncio.Task]

    async def add(self, payload: Any, streamed: bool) -> None:
        if not streamed:
            for choice in payload["choices"]:
                choice |= await self._entries(choice["index"])

    async def chunks(self, payload: Any) -> list[Any]:
        """A choice's entries are streamed after its last chunk, so that this need not wait."""
        chunks = []
        for choice in payload.get("choices", ()):
            if not choice.get("finish_reason"):
                continue
            fields = await self._entries(choice["index"])
            if any(fields.values()):
                added = {"delta": fields} if "delta" in choice else {"text": "", **fields}
                added |= {"index": choice["index"], "logprobs": None, "finish_reason": None}
                head = {name: payload[name] for name in ("id", "object", "created", "model")}
                chunks.append(head | {"choices": [added]})
        return chunks

    async def _entries(self, choice: int) -> dict[str, Any]:
        sequence = self.sequences.get(choice)
        if not (sequence and sequence.attention):
            return {"attention_tokens": None}
        await asyncio.shield(self.verdicts[choice])
        # Step n's entry describes output token n + 1, so it is left out if that token was blocked.
        released = (entry for entry in sequence.attention.entries if entry.step < sequence.cleared)
        entries = [orjson.Fragment(entry.json) for entry in released]
        error = {"attention_tokens_error": sequence.reason} if sequence.reason else {}
        return {"attention_tokens": entries, **error}


async def add_texts(tokenizer: Any, body: Any, payload: Any, streamed: bool) -> None:
    """Adds `texts`. `/tokenize` decodes each token alone, like SGLang; `/detokenize` in context."""

    def decode() -> list[str]:
        if "tokens" not in payload:
            return token_texts(tokenizer, TOKEN_IDS.validate_python(body["tokens"]))
        texts = {token: tokenizer.decode([token]) for token in set(payload["tokens"])}
        return [texts[token] for token in payload["tokens"]]

    payload["texts"] = await asyncio.to_thread(decode)
