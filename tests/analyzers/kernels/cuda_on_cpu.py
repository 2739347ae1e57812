"""Stands in for `analyzers.kernels.cuda.module`: the same source, built by the host's compiler."""

import ctypes
import re
import shutil
import struct
import subprocess
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch

from analyzers.kernels.cuda import FOLDER

ENTRY = 'extern "C" void run_{0}(unsigned* sizes, char* words) {{ run_grid({0}, sizes, words); }}'
FLAGS = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fno-gnu-unique", "-fno-strict-aliasing"]
FLAGS.append("-U_FORTIFY_SOURCE")  # which refuses a jump to another stack

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")


class Module:
    def __init__(self, file, _device, **macros):
        names = re.findall(r"__global__.* void (\w+)", (FOLDER / file).read_text())
        lines = [f"#define {name} {value}" for name, value in macros.items()]
        lines += [f'#include "{Path(__file__).with_suffix(".h")}"', f'#include "{FOLDER / file}"']
        source = "\n".join([*lines, *map(ENTRY.format, names)])
        with TemporaryDirectory() as folder:
            command = ["g++", *FLAGS, "-o", f"{folder}/kernels.so", "-x", "c++", "-"]
            subprocess.run(command, input=source, text=True, check=True)
            self.library = ctypes.CDLL(f"{folder}/kernels.so")

    def run(self, name, grid, threads, *values):
        values = [each.data_ptr() if isinstance(each, torch.Tensor) else each for each in values]
        words = struct.pack("".join("d" if isinstance(x, float) else "q" for x in values), *values)
        self.library[f"run_{name}"](struct.pack("4I", *(threads, *grid, 1, 1)[:4]), words)


module = cache(Module)
