"""Every attribute of vLLM's that Headwatch replaces. Read this file first when upgrading vLLM.

The CPU worker also adds a few ops that are missing from `torch.ops`, and replaces none there.
Each replacement is made as its process starts, and fails the start if its target is gone.
A wrapper takes the original as its first argument.
"""

from collections.abc import Callable, Iterable
from functools import partial
from importlib.metadata import version
from typing import Any

from pipelines.errors import UserError

# In the replica.


def follow_rendering(online: Any, rendering: Any) -> None:
    """Lets `rendering` mark untrusted tokens. `online` is the renderer that all routes share."""
    from vllm.renderers import online_renderer

    _wrap(online, "render_chat", rendering.chat)
    _wrap(online, "render_responses", rendering.responses)
    _wrap(online, "render_responses_harmony_messages", rendering.after_built_in_tool)
    _wrap(online, "render_completion", rendering.completion)
    _wrap(online.renderer, "render_chat_async", rendering.apply_template)
    _wrap(online.renderer, "tokenize_prompts_async", rendering.tokenize)
    _replace(online_renderer, "render_for_completion", rendering.apply_harmony)


def follow_routes(batch: Any, anthropic: Any, rendering: Any) -> None:
    """These two routes rearrange a request before the shared renderer gets it."""
    _wrap(batch, "render_batch_chat_request", rendering.batch)
    _wrap(anthropic, "to_chat_completion_request", rendering.convert_anthropic)


def end_responses(responses: Any, whole: Callable, streamed: Callable) -> None:
    """So that /v1/responses can tell the caller of a block or an error."""
    _wrap(responses, "responses_full_generator", whole)
    _wrap(responses, "responses_stream_generator", streamed)


def separate_stores(responses: Any, new_store: Callable[[], Any]) -> list[Any]:
    """So that a stored Response belongs to its client. Returns the stores, but not the tasks."""
    names = ("response_store", "msg_store", "event_store")
    for name in (*names, "background_tasks"):
        _replace(responses, name, new_store())
    return [getattr(responses, name) for name in names]


def replace_collector(collector: type) -> None:
    """So that a token reaches its sequence without waking a task."""
    from vllm.v1.engine import async_llm

    _replace(async_llm, "RequestOutputCollector", collector)


def replace_validator(owner: Any, validator: Any) -> None:
    """`owner` is a request's class, or the adapter with which FastAPI validates a route's body."""
    _replace(owner, "__pydantic_validator__" if isinstance(owner, type) else "validator", validator)


# In the worker.


def replace_attention(layer: Any, forward: Callable) -> Callable:
    """For the tap, the biases and the rotary probe. Returns the `forward` that it replaces."""
    return _replace(layer.impl, "forward", forward)


def replace_latent_attention(layer: Any, forward: Callable) -> Callable:
    """The same for latent attention, whose backend gets queries with the keys' matrices in them."""
    return _replace(layer, "forward_impl", forward)


def take_query_quantiser(layer: Any) -> Any:
    """With an FP8 cache, the layer would quantise its queries before the tap sees them."""
    return _replace(layer, "query_quant", None)


def follow_batches(runner: Any, prepare: Callable) -> None:
    """The biases must know where each sequence is in the batch."""
    _wrap(runner, "prepare_attn", prepare)


# In the worker, on a machine without a GPU, where vLLM's wheel has no compiled kernels.


def replace_cpu_kernels(ops: Iterable[Callable], delta_attention: Callable) -> None:
    from vllm import _cpu_ops
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention

    for op in ops:
        _replace(_cpu_ops, f"{op.__name__}_cpu", op)
    _replace(gdn_attention, "cpu_gdn_attention_core", delta_attention)


def replace_cpu_linear(layer: Any, linear: Callable) -> None:
    _replace(layer, "cpu_linear", linear)


def hide_cpu_instructions(torch_cpu: Any) -> None:
    """Wherever vLLM finds these instructions, it calls a compiled kernel."""
    _replace(torch_cpu, "_is_amx_tile_supported", lambda: False)
    _replace(torch_cpu, "_is_avx512_bf16_supported", lambda: False)


def _wrap(owner: Any, name: str, wrapper: Callable) -> None:
    _replace(owner, name, partial(wrapper, getattr(owner, name, None)))


def _replace(owner: Any, name: str, new: Any) -> Any:
    if not hasattr(owner, name):
        target = f"{getattr(owner, '__name__', type(owner).__name__)}.{name}"
        raise UserError(
            f"vLLM {version('vllm')} has no {target}, which Headwatch replaces: "
            "install the versions in constraints.txt"
        )
    old = getattr(owner, name)
    setattr(owner, name, new)
    return old
