"""Where attention tokens go in a response, and the tokens' texts to label them with."""

import asyncio
from typing import Any

import orjson
from pydantic import TypeAdapter

from serving.api.request import WatchedRequest
from serving.prompts.texts import token_texts

TOKEN_IDS = TypeAdapter(list[int])


async def add_entries(request: WatchedRequest, payload: Any, streamed: bool) -> None:
    if not streamed:
        for choice in payload["choices"]:
            choice |= await _entries(request, choice["index"])


async def entries_chunks(request: WatchedRequest, payload: Any) -> list[Any]:
    """In a stream they follow the chunk that ends their choice, which so does not wait for them."""
    chunks = []
    for choice in payload.get("choices", ()):
        if not choice.get("finish_reason"):
            continue
        fields = await _entries(request, choice["index"])
        if any(fields.values()):
            own = {"delta": fields} if "delta" in choice else {"text": "", **fields}
            own |= {"index": choice["index"], "logprobs": None, "finish_reason": None}
            head = {name: payload[name] for name in ("id", "object", "created", "model")}
            chunks.append(head | {"choices": [own]})
    return chunks


async def _entries(request: WatchedRequest, choice: int) -> dict[str, Any]:
    sequence = request.sequences.get(choice)
    if not (sequence and sequence.attention):
        return {"attention_tokens": None}
    await asyncio.shield(request.verdicts[choice])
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
