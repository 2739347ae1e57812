"""Starts vLLM with the capturing worker, and builds vLLM's own OpenAI app on top of it."""

import os
from functools import partial
from types import SimpleNamespace
from typing import Any

from fastapi import FastAPI
from vllm.entrypoints.common.cli_args import init_parser_plugin
from vllm.entrypoints.common.startup import cli_env_setup
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM

from pipelines.errors import UserError
from serving.clients.stores import ByClient
from serving.engine import patches
from serving.engine.capture import CAPTURE_VARIABLE, CaptureConfig
from serving.engine.config import EngineConfig
from serving.engine.frontend.client import WatchedEngine
from serving.engine.frontend.collector import Collector
from serving.engine.frontend.rendering import Rendering
from serving.engine.frontend.responses import end_response, end_stream
from serving.engine.frontend.validation import tighten_models, tighten_routes


async def start_engine(config: EngineConfig, capture: CaptureConfig) -> Any:
    cli_env_setup()
    init_parser_plugin(config.args)
    os.environ[CAPTURE_VARIABLE] = capture.model_dump_json()
    try:
        engine = AsyncLLM.from_vllm_config(
            config.vllm,
            usage_context=UsageContext.OPENAI_API_SERVER,
            enable_log_requests=config.args.enable_log_requests,
            aggregate_engine_logging=config.args.aggregate_engine_logging,
            disable_log_stats=config.args.disable_log_stats,
        )
    except RuntimeError:
        if capture.error_file.exists():
            raise UserError(capture.error_file.read_text()) from None
        raise
    await engine.reset_mm_cache()
    return engine


async def build_openai_app(engine: WatchedEngine, config: EngineConfig) -> FastAPI:
    tasks = await engine.get_supported_tasks()
    patches.replace_collector(Collector)
    tighten_models()
    app = build_app(config.args, tasks, engine.model_config)
    tighten_routes(app)
    await init_app_state(engine, app.state, config.args, tasks)
    # vLLM asks its server to exit when the engine dies. Serve's health check sees to that.
    app.state.server = SimpleNamespace(should_exit=False)
    rendering = Rendering(app.state.online_renderer)
    routes = app.state.openai_serving_chat_batch, app.state.anthropic_serving_messages
    patches.follow_routes(*routes, rendering)
    responses = app.state.openai_serving_responses
    stores = [*patches.separate_stores(responses, ByClient), rendering.stored]
    patches.end_responses(responses, partial(end_response, stores), end_stream)
    return app
