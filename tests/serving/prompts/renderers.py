"""vLLM's real renderers with Headwatch's `Rendering` on them, for models that need no weights."""

import asyncio
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import mistral_common
import transformers
import vllm
from huggingface_hub import hf_hub_download
from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.parser.harmony_utils import get_encoding
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.renderers import renderer_from_config
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.renderers.types import ChatTemplateConfig

from pipelines.policy.rules import Policy
from serving.api.request import CURRENT
from serving.clients.keys import CALLER, Caller
from serving.engine import patches
from serving.engine.config import configure
from serving.engine.frontend.rendering import MARKS, Rendering
from serving.prompts.redaction import Redaction
from serving.prompts.untrusted import DEFAULT_ROLES, Span, Trust, untrusted_parts
from serving.settings.model import Settings
from tests.support.harness import SHAPE
from tests.support.models import SMOL, SMOL3

MISTRAL = Path(mistral_common.__file__).with_name("data")
MISTRALS = {
    "mistral-v3": ("mistral_instruct_tokenizer_240323.model.v3", "tokenizer.model.v3"),
    "mistral-v7": ("mistral_instruct_tokenizer_241114.model.v7", "tokenizer.model.v7"),
    "tekken": ("tekken_240911.json", "tekken.json"),
}
CHATML = Path(vllm.__file__).with_name("transformers_utils") / "chat_templates"
TEXT = SHAPE | {"vocab_size": 49_152 + 8}
LOOP = asyncio.new_event_loop()  # vLLM's HTTP client stays with the one that it first ran on
KINDS = ("smollm2", "smollm3", "chatml", "deepseek", *MISTRALS, "harmony")


def save_vision_model(folder):
    """Qwen2-VL's processor and configuration, which has M-RoPE, around SmolLM2's tokenizer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    names = ("vision_start", "vision_end", "image_pad", "video_pad")
    tokenizer.add_special_tokens({"additional_special_tokens": [f"<|{n}|>" for n in names]})
    start, end, image, video = (tokenizer.convert_tokens_to_ids(f"<|{n}|>") for n in names)
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}
    config = transformers.Qwen2VLConfig(
        text_config=TEXT | {"rope_parameters": rope},
        vision_config={"depth": 1, "embed_dim": 64, "hidden_size": 256, "num_heads": 2},
        vision_start_token_id=start,
        vision_end_token_id=end,
        image_token_id=image,
        video_token_id=video,
        architectures=["Qwen2VLForConditionalGeneration"],
    )
    config.save_pretrained(folder)
    images = transformers.Qwen2VLImageProcessor(min_pixels=56 * 56, max_pixels=112 * 112)
    videos = transformers.Qwen2VLVideoProcessor()
    transformers.Qwen2VLProcessor(
        images, tokenizer, videos, tokenizer.chat_template
    ).save_pretrained(folder)
    return config


class Renderer:
    def __init__(self, kind, folder, *flags):
        self.kind, template, flags = kind, None, [*flags]
        config = transformers.LlamaConfig(**TEXT, architectures=["LlamaForCausalLM"])
        if kind in MISTRALS:
            source, name = MISTRALS[kind]
            shutil.copy(MISTRAL / source, folder / name)
            flags.append("--tokenizer-mode=mistral")
        elif kind == "vision":
            config = save_vision_model(folder)
        else:
            transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
        if kind == "harmony":
            config = transformers.GptOssConfig(**TEXT, architectures=["GptOssForCausalLM"])
        elif kind == "deepseek":
            flags.append("--tokenizer-mode=deepseek_v32")
        elif kind == "smollm3":
            template = Path(hf_hub_download(SMOL3, "chat_template.jinja")).read_text()
        elif kind == "chatml":
            template = (CHATML / "template_chatml.jinja").read_text()
        if kind in MISTRALS or kind == "harmony":
            config.vocab_size = 201_088
        config.save_pretrained(folder)
        self.config = configure(Settings(model=str(folder), vllm_flags=(*flags,))).vllm
        renderer = renderer_from_config(self.config)
        renderer.set_chat_template_config(ChatTemplateConfig(template, "auto", True))
        self.online = OnlineRenderer(
            self.config.model_config,
            renderer,
            request_logger=None,
            enable_prompt_token_ids=True,
            enable_auto_tools=kind not in (*MISTRALS, "harmony"),
            tool_parser=None if kind in (*MISTRALS, "harmony") else "hermes",
        )
        convert = AnthropicServingMessages.to_chat_completion_request
        self.anthropic = SimpleNamespace(to_chat_completion_request=convert)
        batch = SimpleNamespace(render_batch_chat_request=print)
        patches.follow_routes(batch, self.anthropic, Rendering(self.online))
        self.decode = get_encoding().decode if kind == "harmony" else self._decode

    def _decode(self, tokens):
        tokenizer = self.online.renderer.tokenizer
        return tokenizer.decode(tokens, skip_special_tokens=self.kind in MISTRALS)

    def render(self, body, route="chat", roles=DEFAULT_ROLES, spans=(), suffice=False, **options):
        """The prompt's tokens, and their marks unless `roles` is None."""
        prompt = self.prompt(body, route, roles, spans, suffice, **options)
        return prompt["prompt_token_ids"], None if roles is None else prompt[MARKS]()

    def prompt(self, body, route="chat", roles=DEFAULT_ROLES, spans=(), suffice=False, **options):
        cuts, client = options.pop("cuts", ()), options.pop("client", None)

        async def render():
            named = [Span(message=n, start=start, end=end) for n, start, end in spans]
            trust = None if roles is None else Trust(roles, named, suffice)
            if trust and route != "built-in":
                name = "input" if route == "responses" else "messages"
                trust = replace(trust, parts={*untrusted_parts(body.get(name), name)}, cuts=cuts)
            redactions = trust and [Redaction(trust, None, None, {}, [])]
            CALLER.set(Caller(Policy(), client))
            CURRENT.set(SimpleNamespace(redactions=redactions, policy=Policy(), choices=0))
            if route == "responses":
                result = await self.online.render_responses(ResponsesRequest(**body), **options)
                return result.engine_input
            if route == "built-in":
                return self.online.render_responses_harmony_messages(body, cache_salt=None)
            if route == "completions":
                return (await self.online.render_completion(CompletionRequest(**body)))[0]
            if route == "messages":
                request = AnthropicMessagesRequest(model="m", max_tokens=1, **body)
                request = self.anthropic.to_chat_completion_request(request)
            else:
                request = ChatCompletionRequest(**body)
            # With Harmony, only /v1/responses passes this on, and so truncates.
            limits = request.build_tok_params(self.config.model_config)
            return (await self.online.render_chat(request, tok_params=limits))[1][0]

        return LOOP.run_until_complete(render())

    def messages_of(self, body):
        """What vLLM stores of a request to /v1/responses."""
        return LOOP.run_until_complete(
            self.online.render_responses(ResponsesRequest(**body))
        ).messages

    def read(self, body, *args, **options):
        """The text of the tokens that are read as documents, and of those read as a user's own."""
        tokens, marks = self.render(body, *args, **options)
        pairs = [*zip(tokens, marks.untrusted, strict=True)]
        return tuple(self.decode([t for t, mark in pairs if mark == kind]) for kind in (1, 2))
