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
    """Adds each choice's `attention_tokens` to one response. Both fields are by choice."""

    sequences: dict[int, Sequence]
    verdicts: dict[int, asyncio.Task]

    async def add(self, payload: Any, streamed: bool) -> None:
        if not streamed:
            for choice in payload["choices"]:
                choice |= await self._entries(choice["index"])

    async def chunks(self, payload: Any) -> list[Any]:
        """Streamed entries follow the chunk that ends their choice, so that it need not wait."""
        chunks = []
        for choice in payload.get("choices", ()):
            if not choice.get("finish_reason"):
                continue
            fields = await self._entries(choice["index"])
            if any(fields.values()):
                own = {"delta": fields} if "delta" in choice else {"text": "", **fields}
                own |= {"index": choice["index"], "logprobs": None, "finish_reason": None}
                head = {name: payload[name] for name in ("id", "object", "created", "model")}
                chunks.append(head | {"choices": [own]})
        return chunks

    async def _entries(self, choice: int) -> dict[str, Any]:
        sequence = self.sequences.get(choice)
        if not (sequence and sequence.attention):
            return {"attention_tokens": None}
        await asyncio.shield(self.verdicts[choice])
        # Step n tells of output token n + 1, which may have been held back.
        entries = [
            orjson.Fragment(e.json) for e in sequence.attention.entries if e.step < sequence.cleared
        ]
        error = {"attention_tokens_error": sequence.reason} if sequence.reason else {}
        return {"attention_tokens": entries, **error}


async def add_texts(tokenizer: Any, asked: Any, payload: Any, streamed: bool) -> None:
    """`/tokenize` decodes each token alone, as SGLang does. Those of `/detokenize` join up."""

    def decode() -> list[str]:
        if "tokens" not in payload:
            return token_texts(tokenizer, TOKEN_IDS.validate_python(asked["tokens"]))
        texts = {token: tokenizer.decode([token]) for token in set(payload["tokens"])}
        return [texts[token] for token in payload["tokens"]]

    payload["texts"] = await asyncio.to_thread(decode)
