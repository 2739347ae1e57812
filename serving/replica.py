"""The model replica: vLLM, its OpenAI app and the relay, in one Serve actor."""

import asyncio
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from logging.handlers import MemoryHandler
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fastapi import FastAPI
from prometheus_client import Metric
from ray import serve
from starlette.middleware import Middleware

from pipelines.actors import metrics, tracing
from pipelines.actors.calls import for_large_messages, with_own_loop
from pipelines.actors.watchdog import die_if_stalled
from pipelines.formats.profile import Profile
from pipelines.formats.snapshot import Layout
from pipelines.log import logger
from pipelines.policy.clients import PolicyFile
from pipelines.policy.rules import default_policy
from pipelines.recording.writer import RecordingWriter, check_folder
from pipelines.store.address import without_password
from serving.api.admission import Admission
from serving.api.answering import GENERATING
from serving.api.body import BodyReader
from serving.api.gateway import Gateway
from serving.api.limits import Limits
from serving.api.schema import declare_fields
from serving.attention.feedback import Feedback, Outcome
from serving.attention.options import AttentionSupport
from serving.attention.sidecar import Fingerprints, take_feedback
from serving.clients.keys import Keys
from serving.clients.quotas import Quotas
from serving.engine.capture import CaptureConfig
from serving.engine.config import configure, shadow_budget
from serving.engine.frontend.client import WatchedEngine
from serving.engine.frontend.reading import Reader
from serving.engine.frontend.server import build_openai_app, start_engine
from serving.engine.frontend.watchdog import kill_if_stalled
from serving.monitor.inspector import inspector_routes
from serving.monitor.reports import Reports
from serving.monitor.routes import monitor_routes
from serving.prompts.texts import token_texts
from serving.relay.recorder import Recorder
from serving.relay.relay import Relay
from serving.scanning.litellm import litellm_routes
from serving.scanning.routes import scan_routes
from serving.scanning.scanner import Scanner
from serving.settings.live_policy import LivePolicy
from serving.settings.model import Settings
from serving.settings.places import profile_folder, store_settings
from serving.settings.profiles import check_rules, explain_rules, usable_profile

STALL_SECONDS = 90  # longer than for the other actors, as its loop also parses large requests
ENDING_SECONDS = 5  # for the reports of sequences that a stop has cut short
# A thread that marks a prompt or stores a snapshot asks a busy loop for the interpreter's lock
# after each of dozens of NumPy calls, and by Python's default each would wait 5 ms.
SWITCH_SECONDS = 0.0002
TOO_LONG = (
    "An analyzer has room for %s tokens of one sequence, so a longer one will be unchecked: "
    "raise --analyzer-bytes, watch fewer --layers or --heads, or lower --max-model-len"
)


@serve.ingress()
class Replica:
    async def __init__(  # type: ignore[misc]
        self,
        settings: Settings,
        policy: PolicyFile,
        profile: Profile | None,
        pool: Any,
        policy_actors: list[Any],
        analyzers_share: float,
        working_folder: Path | None,
        edit_key: str,
        _feedback_reader: Any = None,  # Serve starts what is bound to the replica
    ) -> None:
        if working_folder:
            os.chdir(working_folder)
        sys.setswitchinterval(SWITCH_SECONDS)
        with _keeping_serve_log():
            self.settings, self.config = settings, configure(settings, analyzers_share)
        check_rules(settings, policy, profile, *self.config.watched)
        if settings.record:
            check_folder(settings.record)
        self.tracing = tracing.Tracing()
        self.limits = Limits(settings.max_sequences)
        policy_actors = [for_large_messages(with_own_loop(each)) for each in policy_actors]
        rank = serve.get_replica_context().rank.rank
        self.relay = Relay(with_own_loop(pool), policy_actors, settings.queue_bytes, rank)
        # vLLM measures the GPU's free memory, which an analyzer that is still starting would upset.
        while len(self.relay.analyzers.queues) < (settings.analyzers if analyzers_share else 1):
            await asyncio.sleep(0.1)
        layout = await self._start_engine()

        # The profile is checked again, now with the weights and just as the analyzers check it.
        mismatch = profile.layout_mismatch(layout) if profile else None
        profile = usable_profile(settings, profile, mismatch)
        policy = policy if settings.policy else PolicyFile(rules=default_policy(profile).rules)
        watched = self.config.layers, self.config.heads
        keyless = not (settings.api_key or settings.operator_key)
        folder = profile_folder(settings)
        self.policy = LivePolicy(
            policy, settings.policy, *watched, profile, folder, edit_key, keyless
        )
        self.rules = explain_rules(settings, self.policy.current, profile)
        if not working_folder:  # on a cluster, where no command may be there to print them
            logger.warning("%s", self.rules)
        await self._build_api()
        self.watchdog = asyncio.create_task(kill_if_stalled(self.engine))
        self.stall_guard = asyncio.create_task(die_if_stalled(STALL_SECONDS))

    async def _start_engine(self) -> Layout:
        """Start vLLM, and connect its workers to the relay."""
        settings, config, relay = self.settings, self.config, self.relay
        with TemporaryDirectory(prefix="headwatch-") as folder:
            self.capture = CaptureConfig(
                layers=config.layers,
                heads=config.heads,
                interval=settings.interval,
                spare_bytes=settings.queue_bytes,
                shadow_bytes=shadow_budget(settings),
                preallocated_bytes=shadow_budget(settings) + settings.queue_bytes,
                folder=Path(folder),
                biased_layers=config.full_layers if settings.allow_attention_bias else (),
            )
            connecting = relay.listen(self.capture.address, config.ranks)
            self.engine = await start_engine(config, self.capture)
            layout = await connecting
        if (longest := relay.analyzers.longest) < config.vllm.model_config.max_model_len - 1:
            logger.warning(TOO_LONG, f"{longest:,}")
        if settings.keep_text and (tokenizer := self.engine.renderer.tokenizer):
            relay.texts = partial(token_texts, tokenizer)
        if settings.record:
            writer = RecordingWriter(settings.record.absolute(), settings.record_bytes)
            relay.recorder = Recorder(settings, writer, relay.analyzers.ranks)
        return layout

    async def _build_api(self) -> None:
        """vLLM's OpenAI app, with Headwatch's routes beside its own and the gateway before them."""
        settings, config, relay = self.settings, self.config, self.relay
        sidecar, model = settings.attention_sidecar_url, self.engine.model_config
        layers = config.layers, config.heads, self.capture.biased_layers
        sizes = model.get_total_num_hidden_layers(), model.max_model_len
        self.attention_support = AttentionSupport(settings, *layers, *sizes)
        on_entry = Fingerprints(sidecar).send if sidecar else lambda *_: None
        engine = WatchedEngine(self.engine, relay, settings.interval, config.think_tags, on_entry)
        self.api = await build_openai_app(engine, config)
        store = store_settings(settings)
        reports = Reports(relay.policy_actors, bool(store))
        shown = without_password(store.url) if store else None
        self.api.include_router(monitor_routes(reports, self.policy, shown))
        self.api.include_router(inspector_routes())
        alone = max(settings.replicas, settings.max_replicas or 1) == 1
        quotas = [Quotas(None if alone else actor) for actor in relay.policy_actors.all]
        parts = self.policy, relay, self.limits, quotas
        admission = Admission(*parts, self.tracing.tracer, model.served_model_name)
        scanner = Scanner(admission, Reader(self.api.state, engine, self.has_chat_template))
        self.api.include_router(scan_routes(scanner))
        self.api.include_router(litellm_routes(scanner))
        self.engine_facts, *_ = await self.engine.collective_rpc("describe_engine")
        self.api.add_api_route("/monitor/engine", self.describe)
        declare_fields(self.api)
        # Serve and the router each try a request's path on one route after another.
        self.api.routes.sort(key=lambda route: getattr(route, "path", "") not in GENERATING)
        keys = Keys(settings.api_key, settings.operator_key)
        reader = BodyReader(model.max_model_len, model.supports_multimodal_inputs)
        gateway = Middleware(Gateway, keys, reader, admission, self.attention_support)
        self.api.user_middleware.append(gateway)  # innermost, so that refusals get CORS headers
        self.api.middleware_stack = self.api.build_middleware_stack()

    @property
    def has_chat_template(self) -> bool:
        own = getattr(self.engine.renderer.tokenizer, "chat_template", None)
        return bool(self.config.args.chat_template or own)

    def describe(self) -> dict[str, Any]:
        policy, profile = self.policy.current, self.policy.current.profile
        return self.engine_facts | {
            "layers": self.config.layers,
            "heads": self.config.heads,
            "model": self.engine.model_config.served_model_name,
            "chat": self.has_chat_template,
            "keep_text": bool(self.relay.texts),
            "attention_tokens": self.settings.offers_attention_tokens,
            "policy": policy.hash,
            "profile": profile and profile.hash,
            "rules": [*{rule.name: 0 for each in policy.policies.values() for rule in each.rules}],
            "routes": sorted({getattr(route, "path", "") for route in self.api.routes}),
        }

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self.api

    async def explain_rules(self) -> str:
        return self.rules

    async def metrics(self) -> list[Metric]:
        return metrics.collect(replica=serve.get_replica_context().replica_id.unique_id)

    async def take_feedback(self, batch: list[Feedback]) -> dict[int, Outcome]:
        return await take_feedback(batch, self.relay.sequences.values(), self.attention_support)

    async def check_health(self) -> None:
        # Not vLLM's own error: Serve's controller would stand still while it imports vLLM for it.
        if self.engine.errored:
            raise RuntimeError("the engine has ended")

    async def drain(self, seconds: float) -> None:
        """Take no more requests, and abort those that have not ended in so many seconds."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self.limits.drain(), seconds)
        if self.limits.sequences:
            with suppress(TimeoutError):
                async with asyncio.timeout(ENDING_SECONDS):
                    await self.engine.pause_generation(mode="abort", clear_cache=False)
                    await self.limits.drain()
        await self._flush_recording()
        self.relay.analyzers.close()  # the other actors go next, and that is no loss
        for actor in self.relay.policy_actors.all:
            actor.stopping = True

    async def _flush_recording(self) -> None:
        if self.relay.recorder:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.relay.recorder.flush(), ENDING_SECONDS)

    async def __del__(self) -> None:
        if hasattr(self, "watchdog"):
            self.watchdog.cancel()
        if hasattr(self, "engine"):
            await self.limits.drain()  # of requests that are answered, and still lack a verdict
            await self._flush_recording()
            await asyncio.to_thread(self.tracing.flush)
            self.engine.shutdown()


@contextmanager
def _keeping_serve_log() -> Iterator[None]:
    """vLLM's logging set-up closes every handler in the process.

    Serve's would then buffer without end, and a restarted controller would replace this replica
    for having no log file.
    """
    handlers = logging.getLogger("ray.serve").handlers
    targets = [(each, each.target) for each in handlers if isinstance(each, MemoryHandler)]
    yield
    for handler, target in targets:
        handler.setTarget(target)
