"""`headwatch analyze`: the analyzers and a policy over a recording."""

import os
import signal
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from pipelines.errors import UserError
from pipelines.recording.folder import Folder
from serving.cli.launch import check_cluster, connected_ray, on_stop, scratch_folder
from serving.console import progress
from serving.embedded.cluster import embedded_ray
from serving.embedded.environment import prepare_environment
from serving.settings.model import Settings
from serving.settings.sources import load_settings

if TYPE_CHECKING:
    from pipelines.batch.rerun import Rerun

SETTINGS = ("policy", "profile", "rank", "svd_method", "analyzers", "analyzer_gpus", "ray_address")


def analyze(args: Namespace) -> int:
    """Returns the exit status, which is 1 if a file was skipped."""
    # Not from the environment: what is not given is taken from the recording.
    settings = load_settings({name: getattr(args, name) for name in SETTINGS}, environ={})
    recording, out = Folder.at(args.recording), Folder.at(args.out)
    if out.path == recording.path:
        raise UserError("--out is the recording's own folder: give another")
    paths = recording.files(without=out.path)
    if not paths:
        raise UserError(f"{recording.path} has no files: give the folder of --record")
    if settings.ray_address:
        check_cluster(settings.ray_address)
    with scratch_folder() as scratch, ExitStack() as stack:
        if not settings.ray_address:
            prepare_environment(None, scratch)
        from tqdm import tqdm

        from pipelines.batch import tables
        from pipelines.batch.job import rerun_files
        from pipelines.batch.summary import Summary

        rerun = _rerun(settings)
        _try_first(rerun, recording, paths)
        os.umask(0o077)  # reports can hold text, and their scores help an attacker
        stack.enter_context(_naming(out))
        on_stop(signal.default_int_handler)  # so that the drafts are removed
        writer = stack.enter_context(tables.writing(out))
        with progress("Connecting to Ray" if (address := settings.ray_address) else "Starting Ray"):
            stack.enter_context(
                connected_ray(address, scratch) if address else embedded_ray(scratch)
            )
        on_stop(signal.default_int_handler)  # Ray has set a handler of its own
        pool, summary, skipped = _pool(settings), Summary(), 0
        with tqdm(desc="Analyzing", total=len(paths), unit=" files", mininterval=2) as bar:
            for results in rerun_files(
                recording.filesystem, paths, rerun, *pool, heal=bool(address)
            ):
                writer.write(results)
                for sequence in tables.rows(results, "sequences").to_pylist():
                    summary.add(sequence)
                for file in results.select(["path", "skipped"]).drop_null().to_pylist():
                    bar.write(f"Skipped {file['path']}: {file['skipped']}", sys.stderr)
                    skipped += 1
                bar.update(len(results))
    print(*summary.lines(), sep="\n")
    print(f"\nWrote {', '.join(tables.FILES.values())} to {out.path}.")
    if skipped:
        print(f"headwatch: {skipped} of {len(paths)} files were skipped", file=sys.stderr)
    return int(skipped > 0)


def _rerun(settings: Settings) -> "Rerun":
    from pipelines.batch.rerun import Rerun
    from pipelines.formats.profile import load_profile
    from pipelines.policy.file import load_policy

    return Rerun(
        policy=load_policy(settings.policy) if settings.policy else None,
        profile=load_profile(settings.profile) if settings.profile else None,
        **settings.model_dump(include={"rank", "svd_method"}, exclude_unset=True),
        device="cuda" if settings.analyzer_gpus else "cpu",
    )


def _try_first(rerun: "Rerun", recording: Folder, paths: list[str]) -> None:
    """Refuse before Ray starts, unless one file can be read and judged."""
    from pipelines.recording.file import Unreadable, read_sequence

    causes: dict[bool, str] = {}  # the first of a damaged file, and the first of another kind
    for path in paths:
        try:
            rerun.prepare(read_sequence(recording.filesystem, path))
            return
        except UserError as error:
            causes.setdefault(isinstance(error, Unreadable), f"{path}: {error}")
    raise UserError(f"no file can be analyzed. {causes[min(causes)]}")


def _pool(settings: Settings) -> tuple[int, float]:
    """The analyzers, and the GPUs of each. Ray Data would wait for more than the machine has."""
    import ray

    count, gpus, has = settings.analyzers, settings.analyzer_gpus or 0, ray.cluster_resources()
    for kind, each, flag in (("CPU", 1, "--analyzers"), ("GPU", gpus, "--analyzer-gpus")):
        if count * each > (there := has.get(kind, 0)):
            lack = f"the analyzers need {count * each:g} {kind}s, and Ray has {there:g}"
            if not settings.ray_address:
                raise UserError(f"{lack}: lower {flag}")
            print(f"Some may wait for the cluster to grow: {lack}.", file=sys.stderr)
    return count, gpus


@contextmanager
def _naming(out: Folder) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UserError(f"cannot write in {out.path}: {error}; change --out") from None
