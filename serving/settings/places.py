"""Where a server keeps its reports and its thresholds, unless it is told."""

import hashlib
import os
import re
import sys
from pathlib import Path
from tempfile import TemporaryFile

import platformdirs
from pydantic import SecretStr

from pipelines.formats.identity import model_name
from pipelines.store.address import NONE, SQLITE, StoreSettings
from serving.settings.model import Settings


def state_folder() -> Path:
    return platformdirs.user_state_path("headwatch")


def store_settings(settings: Settings) -> StoreSettings | None:
    """A store that nobody has asked for gets no text and no user's id."""
    given = settings.store and settings.store.get_secret_value()
    if given == NONE:
        return None
    file = state_folder() / f"{_name(settings)}-{settings.port}.sqlite"
    limits = settings.store_days, settings.store_bytes
    return StoreSettings(given or f"{SQLITE}{file}", *limits, private=not given)


def without_unwritable_store(settings: Settings) -> Settings:
    """A server that was given no `--store` also starts where its user has no folder to write in."""
    try:
        if not (settings.store or settings.ray_address):
            state_folder().mkdir(0o700, parents=True, exist_ok=True)
            TemporaryFile(dir=state_folder()).close()
    except OSError as error:
        cause = f"cannot write to {state_folder()}: {error.strerror}"
        print(f"Warning: {cause}. Without --store, reports are only in memory.", file=sys.stderr)
        return settings.model_copy(update={"store": SecretStr(NONE)})
    return settings


def profile_folder(settings: Settings) -> Path:
    """The folder that a server takes thresholds from. Without `--profile`, it need not exist."""
    watched = "" if settings.watches_default else f"{settings.layers} {settings.heads}"
    return (settings.profile or state_folder() / "profiles" / _name(settings, watched)).absolute()


def _name(settings: Settings, variant: str = "") -> str:
    """The model's, for a file. The hash keeps models apart whose names end alike."""
    model = model_name(settings.model)
    model = os.path.abspath(model) if os.path.isdir(model) else model
    ending = re.sub(r"[^\w.-]", "_", model.rpartition("/")[2], flags=re.ASCII)[-80:]
    return f"{ending}-{hashlib.sha256(os.fsencode(model + variant)).hexdigest()[:8]}"
