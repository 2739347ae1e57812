"""Where a server keeps its reports and its thresholds, unless it is told."""

import hashlib
import os
import re
from pathlib import Path

import platformdirs

from pipelines.formats.identity import model_name
from pipelines.store.address import NONE, SQLITE, StoreSettings
from serving.settings.model import Settings


def store_settings(settings: Settings) -> StoreSettings | None:
    """A store that nobody has asked for gets no text and no user's id."""
    given = settings.store and settings.store.get_secret_value()
    if given == NONE:
        return None
    file = platformdirs.user_state_path("headwatch") / f"{_name(settings)}-{settings.port}.sqlite"
    limits = settings.store_days, settings.store_bytes
    return StoreSettings(given or f"{SQLITE}{file}", *limits, private=not given)


def profile_folder(settings: Settings) -> Path:
    """The folder that a server takes thresholds from. Without `--profile`, it need not exist."""
    own = platformdirs.user_state_path("headwatch") / "profiles" / _name(settings)
    return (settings.profile or own).absolute()


def _name(settings: Settings) -> str:
    """The model's, for a file. The hash keeps models apart whose names end alike."""
    model = model_name(settings.model)
    model = os.path.abspath(model) if os.path.isdir(model) else model
    ending = re.sub(r"[^\w.-]", "_", model.rpartition("/")[2], flags=re.ASCII)[-80:]
    return f"{ending}-{hashlib.sha256(os.fsencode(model)).hexdigest()[:8]}"
