"""Handles of Serve's actors, and calls on them that survive the loss of an actor."""

import asyncio
from collections.abc import Awaitable
from typing import Any, cast

from ray import serve
from ray.serve.exceptions import DeploymentUnavailableError


def handle_of(deployment: str) -> Any:
    """A handle of another deployment in this actor's application. It need not have started yet."""
    application = serve.get_replica_context().app_name
    return serve.get_deployment_handle(deployment, application, _check_exists=False)


def for_large_messages(handle: Any) -> Any:
    """Makes the handle use Ray's object store. Serve's fast path uses gRPC, limited to 4 MiB."""
    return handle.options(_by_reference=True)


def with_own_loop(handle: Any) -> Any:
    """Gives a new handle's router an event loop of its own. Serve's fast path uses the caller's.

    A caller may then block. One whose loop is busy waits for 5 of its rounds in a call, not 11.
    """
    handle._init(_run_router_in_separate_loop=True)
    return handle


async def await_call(call: Awaitable[Any]) -> Any:
    """A call that Ray cancels raises ConnectionError. Serve would seem to cancel the caller."""
    try:
        return await call
    except asyncio.CancelledError:
        # A variable for the task would make a cycle with its traceback, and keep the call's rows.
        if cast(asyncio.Task, asyncio.current_task()).cancelling():
            raise
        raise ConnectionError("Ray cancelled the call") from None


async def call_all(handle: Any, seconds: float, method: str, *args: Any) -> tuple[list[Any], int]:
    """Calls `method` on every actor. Returns the answers, and how many live actors timed out.

    Serve's own timeout would discard all answers for the lack of one.
    """
    try:
        async with asyncio.timeout(seconds):  # it waits while the deployment has yet to start
            calls = await handle.broadcast(method, *args)._fetch_replica_results_async()
    except (DeploymentUnavailableError, TimeoutError):
        return [], 0
    waits = (asyncio.wait_for(call.get_async(), seconds) for call in calls)
    results = await asyncio.gather(*waits, return_exceptions=True)
    answers = [result for result in results if not isinstance(result, BaseException)]
    return answers, sum(isinstance(result, TimeoutError) for result in results)
