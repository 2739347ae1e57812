"""Has the model read a prompt for a scan, through vLLM's own routes. Its one token is dropped."""

from collections.abc import Mapping
from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response

from pipelines.log import logger


class Reader:
    def __init__(self, routes: Any, engine: Any, has_chat_template: bool) -> None:
        """`routes` is the state of vLLM's app."""
        self.routes, self.tokenizer = routes, engine.renderer.tokenizer
        self.has_chat_template = has_chat_template
        self.max_length: int = engine.model_config.max_model_len

    def count_tokens(self, text: str) -> int:
        return len(self.tokenizer.encode(text, add_special_tokens=False)) if self.tokenizer else 0

    async def read(self, fields: Mapping[str, Any]) -> bool:
        """`fields` are those of a chat or a completion. False: the model cannot take it."""
        fields = {**fields, "max_tokens": 1, "temperature": 0}
        try:
            if "prompt" in fields:
                request = CompletionRequest.model_validate(fields)
                result = await self.routes.openai_serving_completion.create_completion(request)
            else:
                request = ChatCompletionRequest.model_validate(fields | {"tool_choice": "none"})
                result = await self.routes.openai_serving_chat.create_chat_completion(request)
        except Exception as error:  # vLLM, pydantic and the template each have types of their own
            result = create_error_response(error)
        if isinstance(result, ErrorResponse) and result.error.code >= 500:
            logger.error("A scan has failed: %s", result.error.message)
        return not isinstance(result, ErrorResponse)
