"""Runs the model runner that vLLM uses on a GPU, with its kernels in Triton's interpreter.

vLLM's runner for the CPU cannot speculate. This is slow, and only for tiny models.
"""

import os
from pathlib import Path

HERE = Path(__file__).parent
ENVIRONMENT = {
    "TRITON_INTERPRET": "1",
    "VLLM_PLUGINS": "interpreted",
    "PYTHONPATH": f"{HERE.parents[2]}:{HERE}",
}


def plugin():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # with which vLLM keeps Triton, though it has no GPU
    return "tests.support.interpreted.interpreted_platform.Platform"
