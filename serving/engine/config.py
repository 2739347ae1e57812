"""Turns the settings into vLLM's configuration, and refuses what cannot be watched.

Nothing here loads weights, so the command line runs it first to report a mistake early.
"""

import json
import os
import re
from argparse import Namespace
from dataclasses import dataclass
from typing import Any, NoReturn

from pydantic import ValidationError
from vllm.config import CacheConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from pipelines.errors import UserError
from pipelines.memory import machine_memory
from serving.settings import vllm_flags
from serving.settings.model import Settings
from serving.settings.selection import choose

WORKER = "serving.engine.worker.worker.CapturingWorker"
SHADOW_SHARE = 1 / 3  # of the machine's or its container's memory, for all replicas there
SHARED_UTILIZATION = 0.96  # of a GPU, for the engine and the analyzers together

# How transformers, the hub and vLLM say that there is no such model.
NO_MODEL = re.compile(
    "Invalid repository ID|not a valid model identifier|Repo id must|Can't load the configuration"
    "|couldn't connect to|Cannot find an appropriate cached|gated repo"
)
UNQUANTISED = ("auto", "float16", "bfloat16")
FP8 = ("fp8", "fp8_e4m3", "fp8_e5m2")
FULL_ATTENTION = ("full_attention", "attention", "hybrid")  # as configurations name such a layer
SLIDING = "sliding_attention"
SPECULATION = ("ngram", "ngram_gpu", "eagle", "eagle3", "mtp")
NO_DOMAIN = "none, as the server has no --allowed-media-domains"  # shown as the allowed list
NO_SERVER = "Ray Serve is the HTTP server"
REFUSED_FLAGS = {
    "worker_cls": "Headwatch supplies the worker",
    "enable_sleep_mode": "the shadow cache cannot sleep",
    "enable_prompt_embeds": "a watched sequence needs token ids",
    "enable_extensible_kv_cache": "the shadow cache cannot grow",
    **{
        name: f"it is read from the command line or HEADWATCH_{name.upper()}, not from --config"
        for name in ("host", "port", "api_key")
    },
    **dict.fromkeys(("uds", "grpc", "headless", "api_server_count"), NO_SERVER),
    **dict.fromkeys(("ssl_keyfile", "ssl_certfile", "ssl_ca_certs"), NO_SERVER),
}


@dataclass
class EngineConfig:
    args: Namespace
    vllm: Any  # VllmConfig
    layers: tuple[int, ...]
    heads: tuple[int, ...]
    full_layers: tuple[int, ...]  # all that have full attention

    @property
    def watched(self) -> tuple[str, tuple[int, ...], tuple[int, ...]]:
        """What a profile must have been fitted to."""
        return self.vllm.model_config.model, self.layers, self.heads

    @property
    def ranks(self) -> int:
        """How many tensor-parallel ranks have watched heads."""
        each = self.vllm.model_config.get_num_attention_heads(self.vllm.parallel_config)
        return len({head // each for head in self.heads})

    @property
    def think_tags(self) -> dict[str, list[int]]:
        """The tokens that begin each `think_phase`. Only a reasoning parser knows them."""
        if not ((tags := self.vllm.reasoning_config) and tags.enabled):
            return {}
        start, end = tags.reasoning_start_token_ids, tags.natural_reasoning_end_token_ids
        return {"think": start, "output": end}


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(message)


def _make_parser() -> Any:
    return make_arg_parser(_Parser(add_help=False))


def read_vllm_flags() -> dict[str, int | str | None]:
    """Each flag's `nargs`, also for the spellings that vLLM's help hides."""
    actions = _make_parser()._option_string_actions
    return {flag: actions[flag].nargs for flag in sorted(actions)}


def shadow_budget(settings: Settings) -> int:
    """The bytes that the shadow cache of a replica on this machine may take, over all its ranks."""
    replicas = 1 if settings.node_groups else settings.max_replicas or settings.replicas
    return settings.shadow_bytes or int(machine_memory() * SHADOW_SHARE / replicas)


def configure(settings: Settings, analyzers_share: float = 0) -> EngineConfig:
    """`analyzers_share` of the GPU's memory is left to the analyzers."""
    try:
        args = _parse(settings)
        if analyzers_share:
            asked = args.gpu_memory_utilization or CacheConfig.DEFAULT_GPU_MEMORY_UTILIZATION
            args.gpu_memory_utilization = min(asked, SHARED_UTILIZATION - analyzers_share)
        engine_args = AsyncEngineArgs.from_cli_args(args)
        _refuse_features(engine_args, settings)
        engine_args.enable_extensible_kv_cache = False  # the shadow cache cannot grow
        if engine_args.tensor_parallel_size > 1:
            engine_args.distributed_executor_backend = "mp"  # inside Ray, vLLM may choose Ray
        engine_args.worker_cls = WORKER
        config = engine_args.create_engine_config(UsageContext.OPENAI_API_SERVER)
    except UserError:
        raise
    except Exception as error:  # vLLM, transformers and the hub each have types of their own
        if NO_MODEL.search(str(error)):
            raise UserError(
                f"cannot find the model {settings.model}: give a folder with a config.json, or a "
                "name on the Hugging Face hub, which needs the network once, and HF_TOKEN if the "
                "model is gated"
            ) from None
        raise UserError(f"vLLM cannot serve {settings.model}: {_cause(error)}") from None
    model = config.model_config
    _refuse_model(config)
    if config.speculative_config:  # which a checkpoint can ask for too
        _refuse_speculation(config.speculative_config, settings)
    if model.use_mla and config.lora_config:  # an adapter may change how the keys are made
        raise UserError("latent attention cannot be watched with adapters: remove --enable-lora")
    if model.use_mla and settings.allow_attention_bias:
        raise UserError("--allow-attention-bias cannot steer latent attention: remove it")
    count = model.model_arch_config.total_num_attention_heads
    heads = choose("head", settings.heads, list(range(count)), count)
    full, sliding = _layers_of(model, *FULL_ATTENTION), _layers_of(model, SLIDING)
    if settings.allow_attention_bias and not full:
        raise UserError(f"--allow-attention-bias needs full attention, which {model.model} lacks")
    own = _with_own_keys(model, full) or _with_own_keys(model, sliding)
    usable = own if isinstance(settings.layers, str) else _with_own_keys(model, full + sliding)
    layers = choose("layer", settings.layers, usable, model.get_total_num_hidden_layers())
    if config.cache_config.cache_dtype not in UNQUANTISED:  # which a checkpoint can ask for too
        # With FP8 the tap changes the compiled graph, so its layers must key vLLM's compile cache.
        config.additional_config = {**config.additional_config, "headwatch": [layers, heads]}
    return EngineConfig(args, config, layers, heads, tuple(full))


def _parse(settings: Settings) -> Namespace:
    parser = _make_parser()
    # A --config file may replace the model.
    parser.set_defaults(model=settings.model, tensor_parallel_size=settings.tensor_parallel_size)
    named = [f"--model={settings.model}"] if "model" in settings.model_fields_set else []
    args = parser.parse_args([*settings.vllm_flags, *named])
    for name, reason in REFUSED_FLAGS.items():
        if getattr(args, name) and getattr(args, name) != parser.get_default(name):
            raise UserError(f"--{name.replace('_', '-')} is not supported: {reason}")
    from_file = any(flag.split("=")[0] == "--config" for flag in settings.vllm_flags)
    if from_file and args.tensor_parallel_size != settings.tensor_parallel_size:
        raise UserError("Ray must know --tensor-parallel-size: give it as a flag, not in --config")
    if os.environ.get("VLLM_API_KEY"):
        raise UserError("VLLM_API_KEY is not supported: rename it to HEADWATCH_API_KEY")
    validate_parsed_serve_args(args)
    # To vLLM an empty list means every domain, and it would follow a redirect to any other.
    args.allowed_media_domains = args.allowed_media_domains or [NO_DOMAIN]
    os.environ.setdefault("VLLM_MEDIA_URL_ALLOW_REDIRECTS", "0")
    args.served_model_name = args.served_model_name or [args.model]  # offline, it would be a path
    return args


def _refuse_features(args: Any, settings: Settings) -> None:
    features = {
        "pipeline parallelism": ("pipeline_parallel_size",),
        "data parallelism (use --replicas)": ("data_parallel_size",),
        "context parallelism": ("prefill_context_parallel_size", "decode_context_parallel_size"),
        "micro-batching": ("enable_dbo", "ubatch_size"),
        "KV transfer": ("kv_transfer_config",),
        "KV offloading": ("kv_offloading_size",),
    }
    for feature, names in features.items():
        for name in names:
            if getattr(args, name) != getattr(AsyncEngineArgs, name):
                flag = f"--{name.replace('_', '-')}"
                raise UserError(f"{feature} cannot be watched: remove {flag}")
    if args.kv_cache_dtype not in (*UNQUANTISED, *FP8):
        raise UserError(f"a {args.kv_cache_dtype} KV cache cannot be watched: use fp8, or none")
    if args.kv_cache_dtype in FP8 and settings.allow_attention_bias:
        raise UserError("--allow-attention-bias cannot read an FP8 cache: remove --kv-cache-dtype")
    if args.distributed_executor_backend not in (None, "uni", "mp"):
        raise UserError(
            "the worker must run beside its replica: remove --distributed-executor-backend"
        )


def _refuse_model(config: Any) -> None:
    model = config.model_config
    usable = _layers_of(model, *FULL_ATTENTION, SLIDING)
    obstacles = {
        "runs as a pooling model": model.runner_type != "generate",
        "has sparse attention": hasattr(model.hf_text_config, "index_topk"),
        "mixes latent and linear attention": model.use_mla and model.is_hybrid,
        "is a diffusion model": model.is_diffusion or config.diffusion_config is not None,
        "has an encoder and a decoder": model.is_encoder_decoder,
        "has no softmax attention": model.is_attention_free or not usable,
    }
    for obstacle, present in obstacles.items():
        if present:
            raise UserError(f"{model.model} {obstacle} and cannot be watched: use another model")


def _refuse_speculation(speculation: Any, settings: Settings) -> None:
    if (method := speculation.custom_method or speculation.method) not in SPECULATION:
        raise UserError(f"speculation by {method} cannot be watched: use {', '.join(SPECULATION)}")
    if speculation.enable_adaptive_verification:  # which drops tokens from a scheduled step
        raise UserError("adaptive verification cannot be watched: turn it off")
    if settings.allow_attention_bias:
        raise UserError("--allow-attention-bias cannot follow speculative decoding: remove one")


def _layers_of(model: Any, *wanted: str) -> list[int]:
    config = model.hf_text_config
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None)
    if not kinds:
        kind = SLIDING if model.get_sliding_window() else "full_attention"
        kinds = [kind] * model.get_total_num_hidden_layers()
    return [number for number, kind in enumerate(kinds) if kind in wanted]


def _with_own_keys(model: Any, layers: list[int]) -> list[int]:
    """Gemma's last layers read the keys of earlier ones."""
    shared = getattr(model.hf_text_config, "num_kv_shared_layers", None) or 0
    own = model.get_total_num_hidden_layers() - shared
    return sorted(number for number in layers if number < own)


def _cause(error: Exception) -> str:
    text = error.errors()[0]["msg"] if isinstance(error, ValidationError) else str(error)
    return " ".join(text.removeprefix("Value error, ").split())[:600] or type(error).__name__


if __name__ == "__main__":
    vllm_flags.FILE.write_text(json.dumps(read_vllm_flags(), indent=0) + "\n")
