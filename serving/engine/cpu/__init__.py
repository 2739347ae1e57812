"""Runs vLLM's official wheel, which is built for CUDA, on a machine without a GPU."""

import logging
import multiprocessing
import os

from serving import garbage

# A value of CUDA_VISIBLE_DEVICES. To vLLM an empty one means a GPU that is yet to be assigned.
NO_GPU = "-1"


def platform_plugin() -> str | None:
    """vLLM calls this to choose its platform. None if it has an accelerator or is a CPU build."""
    from vllm.platforms import builtin_platform_plugins

    found = {name for name, detect in builtin_platform_plugins.items() if detect()}
    if os.environ.get("CUDA_VISIBLE_DEVICES") == NO_GPU:
        found.discard("cuda")  # vLLM detects a GPU even if this variable hides it
    if found:
        return None
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        del os.environ["CUDA_VISIBLE_DEVICES"]  # or vLLM would launch Triton kernels
    if multiprocessing.current_process().name.startswith(("EngineCore", "VllmWorker")):
        garbage.pause_while_importing()
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # "No CUDA runtime"
    return "serving.engine.cpu.platform.TorchCpuPlatform"
