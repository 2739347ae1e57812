"""Gives a model's folder the weights that transformers starts a training with.

    python benchmarks/random_weights.py FOLDER

vLLM's own dummy weights are so small that no change to the attention moves a logprob.
"""

import argparse
import sys
from pathlib import Path

import torch
from harness.shape import DEVICE
from safetensors.torch import save_model
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel


def random_model(folder: str | Path) -> PreTrainedModel:
    torch.manual_seed(0)
    with DEVICE:
        config = AutoConfig.from_pretrained(folder)
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    if any(folder.glob("*.safetensors")):
        sys.exit(f"{folder} has weights already")
    save_model(random_model(folder), str(folder / "model.safetensors"))


if __name__ == "__main__":
    main()
