"""vLLM's CPU worker, with torch in place of its compiled ops."""

from typing import Any

import torch

from vllm.v1.worker.cpu_worker import CPUWorker  # isort: skip (it patches torch for the rest)
from vllm.v1.worker.gpu_worker import Worker

from analyzers.kernels.cpu import use_torch_threads
from serving import garbage
from serving.engine import patches
from serving.engine.cpu import ops
from serving.engine.cpu.decode import decode
from serving.engine.cpu.mixers import delta_attention, mix_experts
from serving.engine.cpu.widen import is_emulated, widened_linear

MIN_CACHE_BYTES = 2**30
COMPILED = {
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_quick")),  # only looked up
    "cpu_fused_moe": mix_experts,
    "prepack_moe_weight": lambda weight, packed, _isa: packed.copy_(weight),  # as torch takes it
}


class TorchCpuWorker(CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        patches.replace_cpu_kernels(ops.OPS, delta_attention)
        for name, stand_in in COMPILED.items():  # which the wheel would have registered with torch
            setattr(torch.ops._C, name, stand_in)
        use_torch_threads()  # before vLLM forbids setting their number
        Worker.__init__(self, *args, **kwargs)  # CPUWorker's own only adds NUMA binding, in C++
        self.parallel_config.disable_custom_all_reduce = True

    def load_model(self, **options: Any) -> None:
        garbage.resume()  # vLLM is about to ask for several full collections
        super().load_model(**options)
        # Numba takes seconds to compile each kernel, which the first request should not wait for.
        x = torch.zeros(2, 2, dtype=self.model_config.dtype)
        zero = torch.zeros(1, dtype=torch.int32)
        decode(x[None, :, :1], x[None, None], zero[None], zero, zero + 1, 1)
        if is_emulated(x.dtype):
            widened_linear(x, x, None)
            for layer in self.get_model().modules():
                if hasattr(layer, "cpu_linear") and layer.weight.numel():  # or vLLM has packed it
                    patches.replace_cpu_linear(layer, widened_linear)

    def determine_available_memory(self) -> int:
        """By default room for two longest sequences. vLLM would take most of the memory."""
        cache = self.cache_config
        if cache.kv_cache_memory_bytes:
            return cache.kv_cache_memory_bytes
        layers = self.get_kv_cache_layer_configs().values()
        longest = sum(layer.max_memory_usage_bytes(self.vllm_config) for layer in layers)
        return max(MIN_CACHE_BYTES, 2 * longest)
