"""The real models of the tests. Run as a script, it fetches those files that are not cached."""

import sys

from huggingface_hub import hf_hub_download, try_to_load_from_cache

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
DISTILGPT2 = "distilbert/distilgpt2"
SMOL3 = "HuggingFaceTB/SmolLM3-3B"  # for its template, which writes out tools
COMMON = (
    *("config.json", "generation_config.json", "model.safetensors"),
    *("tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"),
)
FILES = {SMOL: (*COMMON, "special_tokens_map.json"), GPT2: COMMON, DISTILGPT2: COMMON}
FILES[SMOL3] = ("chat_template.jinja",)

if __name__ == "__main__":
    for model, files in FILES.items():
        for file in files:
            if not isinstance(try_to_load_from_cache(model, file), str):
                try:
                    hf_hub_download(model, file)
                except OSError as error:
                    sys.exit(f"The tests need {model} from the Hugging Face hub, once: {error}")
