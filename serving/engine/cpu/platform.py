"""vLLM's CPU platform without its compiled kernels."""

import logging
import os
from typing import Any

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

from serving.engine import patches

# vLLM logs these at a start. They are about its compiled kernels, or about our own choice.
IDLE_WARNINGS = {
    "vllm.v1.worker.cpu_worker": "is not found in LD_PRELOAD",
    "vllm.config.vllm": "Inductor compilation was disabled by user settings",
    "vllm.platforms.cpu": "MLA is enabled on a non-GPU platform",
}
for _name in IDLE_WARNINGS:
    logging.getLogger(_name).addFilter(lambda r: IDLE_WARNINGS[r.name] not in str(r.msg))


class TorchCpuPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls) -> None:
        """There are none."""
        patches.hide_cpu_instructions(torch.cpu)

    @classmethod
    def get_cpu_architecture(cls) -> CpuArchEnum:
        return CpuArchEnum.OTHER  # selects the model runner and sampler that need no Triton

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, **_: Any
    ) -> str:
        if attn_selector_config.use_sparse:
            raise NotImplementedError("Sparse attention needs a GPU.")
        if attn_selector_config.use_mla:
            return "serving.engine.cpu.latent.TorchLatentBackend"
        return "serving.engine.cpu.attention.TorchAttentionBackend"

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode

        parallel = vllm_config.parallel_config
        if parallel.enable_expert_parallel and parallel.world_size > 1:
            # vLLM's experts for the CPU do not ask which rank has an expert.
            raise ValueError("--enable-expert-parallel on several ranks needs GPUs")
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "serving.engine.cpu.worker.TorchCpuWorker"
        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")  # which needs compiled code
        scheduler, cache = vllm_config.scheduler_config, vllm_config.cache_config
        asked = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens
        caching = cache.enable_prefix_caching
        super().check_and_update_config(vllm_config)
        if vllm_config.model_config and vllm_config.model_config.use_mla:
            # vLLM has turned these off, since its own kernel for latent attention lacks them.
            scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens = asked
            cache.enable_prefix_caching = caching
        if parallel.world_size == 1:
            parallel.distributed_executor_backend = "uni"
        # Some sampling functions compile themselves at first use, which takes about a minute.
        os.environ["TORCHDYNAMO_DISABLE"] = "1"
        # oneDNN and torch each keep 1,024 matrix kernels, one a batch size: most of a gigabyte.
        for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(cache, "64")
