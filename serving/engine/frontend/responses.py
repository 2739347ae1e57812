"""How a Response of `/v1/responses` ends, so that its caller learns of a block, cut or error."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from openai.types.responses import ResponseErrorEvent
from vllm.entrypoints.openai.responses.protocol import ResponseCompletedEvent, ResponsesResponse
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response

from pipelines.log import logger
from serving.api.request import CURRENT
from serving.api.verdicts import verdict_of


async def end_response(
    stores: list, build: Any, request: Any, sampling: Any, outputs: Any, *args: Any, **options: Any
) -> Any:
    """vLLM sends, streams and stores the one object that it builds here.

    `stores` have something of each stored Response, by its id.
    """
    watched, fields = CURRENT.get(), {}

    async def until_judged() -> AsyncIterator[Any]:
        """So a background Response has its verdict as soon as it shows as ended."""
        async for output in outputs:
            yield output
        if verdict := await verdict_of(watched, [*watched.verdicts]):
            fields["verdict"] = verdict

    response = await build(request, sampling, until_judged(), *args, **options)
    if isinstance(response, ResponsesResponse):
        response.model_extra.update(fields)
        if watched.blocked and response.incomplete_details:
            response.incomplete_details.reason = "content_filter"
    if watched.superseded:
        for store in stores:
            store.pop(request.request_id, None)
    return response


async def end_stream(stream: Any, *args: Any, **options: Any) -> AsyncIterator[Any]:
    """Ends a Responses stream so that the `openai` client can tell how.

    That client gives the final response only after `response.completed`, so a block sends this
    before `response.incomplete`. On an error, vLLM would close the connection without an event.
    """
    count = 0
    try:
        async with aclosing(stream(*args, **options)) as events:
            async for event in events:
                if event.type == "response.incomplete" and CURRENT.get().blocked:
                    fields = {"response": event.response, "sequence_number": count}
                    yield ResponseCompletedEvent(type="response.completed", **fields)
                    event.sequence_number += 1
                count += 1
                yield event
    except Exception as cause:
        error = create_error_response(cause).error
        if error.code >= 500:
            logger.exception("A stream has failed")
        fields = {"code": error.type, "message": error.message, "param": error.param}
        fields["error"] = error.model_dump()  # which is what the client raises on
        yield ResponseErrorEvent(type="error", sequence_number=count, **fields)
