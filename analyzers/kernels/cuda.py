"""Compiles and launches the kernels written in CUDA C++, which choose each thread's registers.

The compiler, NVRTC, comes with torch, so they need no CUDA toolkit. `cuda.core` is imported late,
as that takes half a second, which a process without a GPU is spared.
"""

from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

FOLDER = Path(__file__).parent


def build(file: str, architecture: str, **macros: int) -> Any:
    from cuda.core import Program, ProgramOptions

    defined = [(name, str(value)) for name, value in macros.items()]
    options = ProgramOptions(
        name=file, std="c++17", arch=architecture, include_path=str(FOLDER), define_macro=defined
    )
    return Program((FOLDER / file).read_text("utf-8"), "c++", options).compile("cubin")


class Module:
    def __init__(self, file: str, device: torch.device, **macros: int) -> None:
        self.device = device
        major, minor = torch.cuda.get_device_capability(device)
        self.kernel = cache(build(file, f"sm_{major}{minor}", **macros).get_kernel)

    def run(self, name: str, grid: tuple[int, ...], threads: int, *values: Tensor | float) -> None:
        """On torch's current stream. To the kernel, an int is a long and a float a double."""
        from cuda.core import Device, LaunchConfig, Stream, launch

        if 0 in grid:
            return
        words = (each.data_ptr() if isinstance(each, Tensor) else each for each in values)
        with torch.cuda.device(self.device):
            Device(self.device.index).set_current()
            stream = Stream.from_handle(torch.cuda.current_stream().cuda_stream)
            launch(stream, LaunchConfig(grid=grid, block=threads), self.kernel(name), *words)


module = cache(Module)
