"""`headwatch tune-lsh`: tries LSH attention's settings on a model's own tensors."""

import math
from argparse import Namespace
from collections import defaultdict
from pathlib import Path
from statistics import fmean, median
from typing import Any

import orjson
import torch
from matplotlib.figure import Figure
from safetensors import SafetensorError
from torch import Tensor
from tqdm import tqdm
from transformers import AttentionInterface, AttentionMaskInterface, AutoModel, AutoTokenizer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.utils import logging

from analyzers.lsh.attention import REFUSED
from analyzers.lsh.tuning import RATIOS, Result, Setting, advise, sweep
from pipelines.errors import UserError

QUERIES = 32  # of the text's last tokens, on which each setting's error is measured
MIN_TOKENS, MAX_TOKENS = 512, 2**24
CHARACTERS_PER_TOKEN = 32  # an upper bound, so that a large file is not read whole
Results = dict[Setting, dict[int, Result]]  # by setting, then by layer


def tune(args: Namespace) -> None:
    if not MIN_TOKENS <= args.tokens <= MAX_TOKENS:
        raise UserError(f"--tokens cannot be {args.tokens}: give {MIN_TOKENS} to {MAX_TOKENS}")
    if not 0 < args.max_error < math.inf:
        raise UserError(f"--max-error cannot be {args.max_error}: it should be above 0")
    text = read_text(args.text, args.tokens * CHARACTERS_PER_TOKEN)
    results, length = measure(args.model, text, args.tokens)
    advice = advise(results, args.max_error)
    curves: dict[str, list[Result]] = defaultdict(list)
    for (method, _), layers in results.items():
        name = method if isinstance(method, str) else "LSH ({}, {})".format(*method)
        reads, errors = zip(*layers.values(), strict=True)
        curves[name].append(Result(fmean(reads), median(errors)))
    _plot(curves, f"{args.model}, {length:,} tokens", args.plot)

    settings = (*advice.setting.method, advice.setting.ratio)
    chosen = dict(zip(("num_hashes", "bucket_size", "sample_ratio"), settings, strict=True))
    chosen["exact_layers"] = advice.exact_layers
    if args.json:
        points = {name: [point._asdict() for point in curve] for name, curve in curves.items()}
        whole = {"tokens": length, "advice": chosen, "read": advice.read, "curves": points}
        return print(orjson.dumps(whole).decode())
    print(f"Error of the median layer, at {length:,} tokens; LSH is (num_hashes, bucket_size).\n")
    print(f"{'sample_ratio':16}", *(f"{ratio:6.2f}" for ratio in RATIOS))
    for name, curve in curves.items():
        print(f"{name:16}", *(f"{point.error:6.3f}" for point in curve))
    if advice.read == 1:
        print(
            f"\nNo layer is within {args.max_error:g}: raise --max-error, or use exact attention."
        )
    else:
        share = f"{advice.read:.0%} of keys are read"
        print(f"\nEach layer is within {args.max_error:g}, and {share}, with")
        print(f"  LSHKVCache({', '.join(f'{name}={value}' for name, value in chosen.items())})")
    print(f"The plot is in {args.plot}.")


def read_text(path: Path | None, characters: int) -> str:
    if path is None:
        from pydoc_data.topics import topics

        chapters = ("execmodel", "objects", "types", "specialnames", "compound")
        return " ".join(word for chapter in chapters for word in topics[chapter].split())
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.read(characters)
    except OSError as error:
        raise UserError(f"cannot read --text {path}: {error.strerror}") from None
    except UnicodeError:
        raise UserError(f"--text {path} is not UTF-8: save it as that") from None


@torch.inference_mode()
def measure(name: str, text: str, max_tokens: int) -> tuple[Results, int]:
    """Try all settings on each layer during one exact prefill. Also returns the token count."""
    results: Results = defaultdict(dict)

    def attend(
        module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any
    ) -> Any:
        if part := next((part for part in REFUSED if options.get(part) is not None), None):
            raise UserError(f"LSH attention cannot apply the {part} of {name}: use another model")
        if getattr(module, "is_causal", True) and not options.get("sliding_window"):
            scale = options.get("scaling") or q.shape[-1] ** -0.5
            for setting, result in sweep(q[:, :, -QUERIES:], k, v, scale):
                results[setting][module.layer_idx] = result
        bar.update()
        return sdpa_attention_forward(module, q, k, v, attention_mask, **options)

    AttentionInterface.register("tune_lsh", attend)
    AttentionMaskInterface.register("tune_lsh", sdpa_mask)
    logging.set_verbosity_error()
    device, dtype = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", torch.float32)
    try:
        tokens = AutoTokenizer.from_pretrained(name).encode(text)
        model = AutoModel.from_pretrained(name, dtype=dtype, attn_implementation="tune_lsh")
    except (OSError, ValueError, SafetensorError) as error:
        raise UserError(f"cannot load the model {name}: {str(error).splitlines()[0]}") from None
    config = model.config.get_text_config()
    max_tokens = min(max_tokens, getattr(config, "max_position_embeddings", max_tokens))
    if model.config.is_encoder_decoder or max_tokens < MIN_TOKENS:
        raise UserError(f"{name} is no decoder for {MIN_TOKENS} tokens or more: use another model")
    tokens = tokens[:max_tokens]
    if len(tokens) < MIN_TOKENS:
        raise UserError(f"the text has {len(tokens)} tokens: give --text at least {MIN_TOKENS}")
    with tqdm(desc="Trying settings", total=config.num_hidden_layers, unit=" layers") as bar:
        model.to(device)(torch.tensor([tokens], device=device), use_cache=False)
    if not results:
        raise UserError(f"{name} has no causal full-attention layer to sample: use another model")
    return results, len(tokens)


def _plot(curves: dict[str, list[Result]], title: str, path: Path) -> None:
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        axes.plot(*zip(*curve, strict=True), "o-" if "LSH" in name else "s--", label=name)
    axes.set(xlabel="keys read", ylabel="relative error of the median layer", yscale="log")
    axes.set_xticks(RATIOS)
    axes.set_title(title, parse_math=False)
    axes.xaxis.set_major_formatter("{x:.0%}")
    axes.grid(alpha=0.3, which="both")
    figure.legend(loc="outside right center")
    figure.savefig(path, dpi=90)
