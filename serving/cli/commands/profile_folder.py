"""The folder that `calibrate` writes a profile to."""

from pathlib import Path

from pipelines.errors import UserError
from pipelines.formats.profile import MANIFEST, Profile, load_profile


def profile_to_replace(folder: Path, force: bool) -> Profile | None:
    try:
        return load_profile(folder)
    except UserError as error:
        if force or not (folder / MANIFEST).exists():
            return None
        cause = str(error).rpartition("; ")[0]  # without the advice, which is not meant for --out
        raise UserError(f"{cause}; change --out, or give --force to replace it") from None


def save_profile(profile: Profile, folder: Path, flag: str = "--out") -> None:
    try:
        profile.save(folder)
    except OSError as error:
        raise UserError(f"{error}; make room, or give another {flag}") from None
    print(f"Wrote profile {profile.hash} of {profile.manifest.model} to {folder}.")
