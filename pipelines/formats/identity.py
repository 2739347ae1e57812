"""Whether two names or folders are one model."""

import hashlib
import os
import re
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

SAMPLES, SAMPLE_BYTES = 16, 4096


def model_name(model: str) -> str:
    """Offline, vLLM replaces a model's name by its folder in the hub's cache. This undoes that."""
    cached = re.search(r"models--([^/]+)/snapshots/[^/]+/?$", model)
    return cached[1].replace("--", "/") if cached else model.rstrip("/")


def weights_digest(model: str) -> str | None:
    """A hash of samples of the model's weights, if they are on this machine as safetensors."""
    try:
        folder = Path(model).expanduser()
        if not folder.is_dir():
            config = try_to_load_from_cache(model, "config.json")
            if not isinstance(config, str):
                return None
            folder = Path(config).parent
        files = sorted(folder.glob("model*.safetensors"))
        digest = hashlib.sha256()
        for path in files:
            with path.open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                for i in range(SAMPLES):
                    digest.update(os.pread(file.fileno(), SAMPLE_BYTES, size * i // SAMPLES))
    except (OSError, ValueError):  # the hub refuses a malformed name with ValueError
        return None
    return digest.hexdigest()[:16] if files else None
