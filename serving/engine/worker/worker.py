"""vLLM's worker, extended: taps the watched layers, and writes their rows to the shadow cache."""

import logging
import os
from dataclasses import replace
from typing import Any, cast

import torch
from vllm.platforms import current_platform

if any(kind.__module__.startswith("serving.") for kind in type(current_platform).mro()):
    from serving.engine.cpu.worker import TorchCpuWorker as Worker
elif current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as Worker  # type: ignore[no-redef]
else:
    from vllm.v1.worker.gpu_worker import Worker  # type: ignore[no-redef]

from vllm.config import get_layers_from_vllm_config
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.v1.core.kv_cache_planning import get_kv_cache_groups
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

from analyzers.attention_tokens import Bias
from pipelines.errors import UserError
from pipelines.formats.identity import weights_digest
from pipelines.formats.snapshot import Layout
from serving.engine.capture import CAPTURE_VARIABLE, CaptureConfig
from serving.engine.worker.follower import Follower
from serving.engine.worker.layers import (
    describe,
    find_watched,
    group_of,
    keeping_blocks,
    latent_of,
    up_projection,
)
from serving.engine.worker.memory import limit_cache
from serving.engine.worker.rotary import probe_rotary
from serving.engine.worker.shadow import ShadowWriter
from serving.engine.worker.staging import Staging, staging_bytes
from serving.engine.worker.steering import Steering
from serving.engine.worker.tap import KeyTap, LatentTap, Target
from serving.engine.worker.tracker import Tracker
from serving.transport import ranks

logger = logging.getLogger(__name__)


class CapturingWorker(Worker):
    """A rank that has none of the watched heads has no taps, and so no shadow and no follower."""

    follower: Follower | None = None  # None during the warm-up, whose rows nobody will read

    def load_model(self, **options: Any) -> None:
        self.capture = CaptureConfig.model_validate_json(os.environ[CAPTURE_VARIABLE])
        with self.capture.passing_errors_on():
            super().load_model(**options)
            every = get_layers_from_vllm_config(self.vllm_config, Attention)
            every |= get_layers_from_vllm_config(self.vllm_config, MLAAttention)
            modules = {*self.get_model().modules()}  # and so none of a draft model's
            found = {name: layer for name, layer in every.items() if layer in modules}
            self.watched = find_watched(found, self.capture.layers)
            self.kept = keeping_blocks([*every.values()], self.watched)
            try:
                rotary, measured = probe_rotary(self, list(found.values()), self.watched), True
            except Exception as error:  # only the detectors need the rotation
                logger.warning("No profile can be used: the rotary probe failed with %r", error)
                rotary, measured = None, False
            self.steering = Steering(found, self.capture.biased_layers, self.model_runner)
        count, size = self.watched[0].num_heads, self.parallel_config.tensor_parallel_size
        rank = get_tensor_model_parallel_rank()
        own = {head: head % count for head in self.capture.heads if head // count == rank}
        latent, key_count = latent_of(self.watched[0]), self.watched[0].num_kv_heads * size
        if latent:  # from which each head makes a key of its own
            key_count = count * size
        elif size > 1:  # several ranks may hold the same key head
            key_count = min(key_count, self.model_config.get_total_num_kv_heads())
        heads = describe(self.watched, self.capture.layers, own, count * size // key_count)
        self.layout = Layout(
            model=self.model_config.model,
            dtype=cast(Any, str(self.model_config.dtype).removeprefix("torch.")),
            heads=replace(heads, rotary=rotary),
            rotary=getattr(self.model_config.hf_text_config, "rope_parameters", None),
            rotary_measured=measured,
            weights_digest=weights_digest(self.model_config.model),
            latent=latent,
        )
        tap = LatentTap if latent else KeyTap
        self.taps = [tap(layer, [*own.values()], self.device) for layer in self.watched if own]
        self.up_projection = up_projection(self.watched, [*own.values()]) if latent and own else b""

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        configs = super().get_kv_cache_layer_configs()
        for name in (layer.layer_name for layer in self.kept if layer.layer_name in configs):
            configs[name] = replace(configs[name], manager_config=FullAttentionManager.config())
        return configs

    def determine_available_memory(self) -> int:
        """What is left for the KV cache, and no more blocks than the shadow can have too."""
        available = super().determine_available_memory()
        if self.cache_config.kv_cache_memory_bytes or not self.taps:
            return available  # an explicit size is for the KV cache alone, as in vLLM
        groups = get_kv_cache_groups(self.vllm_config, self.get_kv_cache_layer_configs())
        cache_bytes = max(group.page_size_bytes for group in groups)  # any group can get any block
        shadow_bytes = groups[group_of(self.watched[0], groups)].block_size * self.layout.row_bytes
        if current_platform.is_cpu():  # where both caches come out of the same memory
            available = available * cache_bytes // (cache_bytes + shadow_bytes)
        else:
            available -= staging_bytes(self.layout, self.scheduler_config.max_num_batched_tokens)
        if not (budget := self.capture.shadow_bytes):
            return available
        least = 0
        if self.model_config.original_max_model_len != -1:  # with -1, vLLM fits it to the cache
            # Room for one longest sequence, and for a block that vLLM never uses.
            least = 1 + sum(g.max_allocated_blocks_per_request(self.vllm_config) for g in groups)
        return limit_cache(available, self._own_share(budget), least, cache_bytes, shadow_bytes)

    def _own_share(self, size: int) -> int:
        return size * len(self.layout.heads.heads) // len(self.capture.heads)

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        super().initialize_from_config(kv_cache_config)
        groups = kv_cache_config.kv_cache_groups
        with self.capture.passing_errors_on():
            self.steering.attach(groups)
        if not self.taps:
            return
        tables = [group_of(layer, groups) for layer in self.watched]
        block_size, *others = {groups[table].block_size for table in tables}
        with self.capture.passing_errors_on():
            if others:
                raise UserError(
                    "the watched layers differ in their blocks; give --layers of a kind"
                )
        tokens = self.scheduler_config.max_num_batched_tokens
        self.staging = staging = Staging(self.layout, tokens, self.device)
        for i, tap in enumerate(self.taps):
            tap.target = Target(staging.rows[:, :, i], staging.slots[:, :, i], staging.half)
        capture = self.capture
        spare, preallocated = map(
            self._own_share, (capture.spare_bytes, capture.preallocated_bytes)
        )
        sizes = kv_cache_config.num_blocks, block_size, spare
        preallocated = 0 if current_platform.is_cpu() else preallocated
        self.shadow = ShadowWriter(self.layout, *sizes, preallocated, self.up_projection)
        send = ranks.connect(capture.address, self.shadow.file, self.shadow.shape)
        self.tracker = Tracker(self.shadow, send, tables, capture.interval)

    def compile_or_warm_up_model(self) -> Any:
        times = super().compile_or_warm_up_model()
        self.steering.warming_up = False
        if current_platform.is_cpu():  # which has no warm-up of its own
            self.model_runner._dummy_run(1, skip_attn=True, is_profile=True)
        with self.capture.passing_errors_on():
            for number, tap in zip(self.capture.layers, self.taps, strict=False):
                if not tap.reached:
                    problem = "bypasses vLLM's attention and cannot be watched"
                    raise UserError(f"layer {number} {problem}")
        if self.taps:
            speculates = self.speculative_config is not None
            self.follower = Follower(self.staging, self.shadow, self.tracker, speculates)
        return times

    @torch.inference_mode()
    def execute_model(self, scheduler_output: Any) -> Any:
        self.steering.follow(scheduler_output)
        if not self.follower:
            return super().execute_model(scheduler_output)
        self.follower.before_forward(scheduler_output)
        output = super().execute_model(scheduler_output)
        self.follower.after_forward(scheduler_output)
        return output

    @torch.inference_mode()
    def sample_tokens(self, grammar_output: Any) -> Any:
        state = self.model_runner.execute_model_state  # None if the forward pass has failed
        output = super().sample_tokens(grammar_output)
        if self.follower and state:
            self.follower.after_sampling(self.model_runner, state.input_batch)
        return output

    def add_biases(self, sequence: str, biases: list[list]) -> int | None:
        return self.steering.add(sequence, [Bias(*bias) for bias in biases])

    def describe_engine(self) -> dict[str, Any]:
        """How the engine really runs, after every fallback that vLLM may have taken."""
        compilation = self.vllm_config.compilation_config
        return {
            "backend": type(self.watched[0].impl).__name__,
            "compilation": compilation.mode.name,
            "cuda_graphs": compilation.cudagraph_mode.name,
            "async_scheduling": bool(self.scheduler_config.async_scheduling),
            "chunked_prefill": self.scheduler_config.enable_chunked_prefill,
            "prefix_caching": self.cache_config.enable_prefix_caching,
        }
