"""Tiny models with a way to draft tokens. They say only four words, so a draft is often right."""

import json

import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from tests.support.harness import LATENT_SHAPE, SHAPE, save_tiny_model

WIDTH, LAYERS = SHAPE["hidden_size"], SHAPE["num_hidden_layers"]


def save_speculating_model(folder, method, dtype=torch.float32, **options):
    """Returns the model, and the flag that has it speculate."""
    config = hf.LlamaConfig(**SHAPE)
    if method == "mtp":  # whose draft is one more layer in the same file
        config = hf.DeepseekV3Config(**LATENT_SHAPE | {"num_hidden_layers": LAYERS + 1})
    model = save_tiny_model(folder / "target", dtype, config, **options)
    weights = load_file(file := f"{model}/model.safetensors")
    head = weights["lm_head.weight"]
    head[12:14] = -head[10:12]
    head[:10] = head[14:] = 0
    join = (torch.randn(WIDTH, 2 * WIDTH) * 0.05).to(dtype)  # of a token and the state before it
    speculation = {"method": method, "num_speculative_tokens": 3}
    if method == "ngram":
        speculation |= {"prompt_lookup_min": 1, "prompt_lookup_max": 2}
    elif method == "eagle":
        speculation["model"] = _save_eagle(folder / "draft", weights, join)
    else:
        _add_mtp(folder / "target", weights, join)
    save_file(weights, file, {"format": "pt"})
    return model, f"--speculative-config={json.dumps(speculation)}"


def _save_eagle(folder, target, join):
    """Its one layer is a copy of the target's second."""
    config = hf.LlamaConfig(**SHAPE | {"num_hidden_layers": 1}, architectures=["LlamaForCausalLM"])
    config.save_pretrained(folder)
    weights = {
        name.replace("model.layers.1.", "layers.0."): weight
        for name, weight in target.items()
        if name.startswith("model.layers.1.") and "input_layernorm" not in name
    }
    save_file(weights | {"fc.weight": join}, folder / "model.safetensors")
    return str(folder)


def _add_mtp(folder, weights, join):
    own = {"eh_proj": join, "shared_head.head": weights["lm_head.weight"]}
    own |= dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), weights["model.norm.weight"])
    own["embed_tokens"] = weights["model.embed_tokens.weight"]
    weights |= {f"model.layers.{LAYERS}.{name}.weight": each.clone() for name, each in own.items()}
    config = json.loads((folder / "config.json").read_text())
    config |= {"num_hidden_layers": LAYERS, "num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
