"""Gathers the settings from flags, the environment and the Serve application's arguments."""

import os
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from pipelines.errors import UserError, near_miss, suggest
from serving.settings.model import NAMES, SECRETS, Settings
from serving.settings.vllm_flags import VLLM_NAMES, as_flags

ALIASES = {"attention_capture_layers": "layers"}
SVD_VARIABLES = {"HEADS": "heads", "INTERVAL": "interval", "RANK": "rank", "METHOD": "svd_method"}


def load_settings(given: Mapping[str, Any], environ: Mapping[str, str] = os.environ) -> Settings:
    """`given` wins over the environment. A name that is a flag of vLLM's goes to `vllm_flags`."""
    found = _from_environment(environ)
    for key, value in given.items():
        name = key.lstrip("-").replace("-", "_").lower()
        if value is not None:
            found[ALIASES.get(name, name)] = ("--" + name.replace("_", "-"), value)
    values = {name: value for name, (_, value) in found.items()}
    explicit = values.pop("vllm_flags", ())
    flags: list[str] = []
    for name in [name for name in values if name not in NAMES]:
        if name not in VLLM_NAMES:
            raise UserError(f"unknown setting {name!r}; {suggest(name, [*NAMES, *VLLM_NAMES])}")
        flags += as_flags(name, values.pop(name))
    try:
        return Settings(**values, vllm_flags=(*flags, *explicit))
    except ValidationError as error:
        first = error.errors()[0]
        source, value = found[str(first["loc"][0])]
        problem = first["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        shown = "this" if first["loc"][0] in SECRETS else repr(value)
        raise UserError(f"{source} cannot be {shown}: {problem}") from None


def _from_environment(environ: Mapping[str, str]) -> dict[str, tuple[str, Any]]:
    """For each setting that the environment has: the variable's name, and its value."""
    names = {
        f"{prefix}_SVD_{suffix}": name
        for prefix in ("WHITEBOX", "GLASSBOX")
        for suffix, name in SVD_VARIABLES.items()
    }
    for name in (*VLLM_NAMES, *ALIASES, *NAMES):
        names[f"HEADWATCH_{name.upper()}"] = ALIASES.get(name, name)
    for variable in environ.keys() - names.keys():
        # Only a near miss is refused: Kubernetes names variables after services called headwatch.
        if variable.upper().startswith("HEADWATCH_") and (
            meant := near_miss(variable[len("HEADWATCH_") :], (*NAMES, *VLLM_NAMES))
        ):
            raise UserError(f"unknown variable {variable}; did you mean HEADWATCH_{meant.upper()}?")
    return {
        name: (variable, environ[variable].strip())
        for variable, name in names.items()
        if environ.get(variable, "").strip()
    }
