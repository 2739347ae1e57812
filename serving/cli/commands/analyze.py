"""`headwatch analyze`: the analyzers and a policy over a recording."""

import os
import signal
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from tqdm import tqdm

from pipelines.errors import UserError
from pipelines.recording.folder import Folder
from serving.cli.arguments import read_settings
from serving.cli.launch import check_cluster, connected_ray, on_stop, scratch_folder
from serving.console import progress
from serving.embedded.cluster import embedded_ray
from serving.embedded.environment import prepare_environment
from serving.settings.model import Settings

if TYPE_CHECKING:
    from pipelines.batch.rerun import Rerun


def analyze(args: Namespace) -> int:
    """Returns the exit status, which is 1 if a file was skipped."""
    settings = read_settings(args, environ={})  # what no flag gives comes from the recording
    address = settings.ray_address
    recording, out = Folder.at(args.recording), Folder.at(args.out)
    if out.path == recording.path:
        raise UserError("--out is the recording's own folder: give another")
    paths = recording.files(without=out.path)
    if not paths:
        raise UserError(f"{recording.path} has no files: give the folder of --record")
    if address:
        check_cluster(address)
    with scratch_folder() as scratch, ExitStack() as stack:
        if not address:
            prepare_environment(None, scratch)
        from pipelines.batch import tables
        from pipelines.batch.job import rerun_files
        from pipelines.batch.summary import Summary

        rerun = _checked_rerun(settings, recording, paths)
        os.umask(0o077)  # reports can hold text, and their scores help an attacker
        stack.enter_context(_explaining_write_errors(out))
        on_stop(signal.default_int_handler)  # so that Ctrl-C removes the unfinished output files
        writer = stack.enter_context(tables.writing(out, tables.results_schema(rerun.signals)))
        with progress("Connecting to Ray" if address else "Starting Ray"):
            stack.enter_context(
                connected_ray(address, scratch) if address else embedded_ray(scratch)
            )
        on_stop(signal.default_int_handler)  # Ray has set a handler of its own
        count, gpus, heal = settings.analyzers, settings.analyzer_gpus or 0, bool(address)
        _check_resources(count, gpus, can_grow=bool(address))
        summary, skipped = Summary(), 0
        with tqdm(desc="Analyzing", total=len(paths), unit=" files", mininterval=2) as bar:
            for results in rerun_files(recording.filesystem, paths, rerun, count, gpus, heal):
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


def _checked_rerun(settings: Settings, recording: Folder, paths: list[str]) -> "Rerun":
    """Refuses before Ray starts, unless the policy and the profile can judge at least one file."""
    from pipelines.batch.rerun import Rerun
    from pipelines.formats.profile import load_profile
    from pipelines.policy.file import load_policy
    from pipelines.recording.file import Unreadable, read_sequence

    rerun = Rerun(
        policy=load_policy(settings.policy) if settings.policy else None,
        profile=load_profile(settings.profile) if settings.profile else None,
        **settings.model_dump(include={"rank", "svd_method"}, exclude_unset=True),
        device="cuda" if settings.analyzer_gpus else "cpu",
    )
    causes: dict[bool, str] = {}  # by whether the file is damaged, which is the less useful cause
    for path in paths:
        try:
            rerun.prepare(read_sequence(recording.filesystem, path))
            return rerun
        except UserError as error:
            causes.setdefault(isinstance(error, Unreadable), f"{path}: {error}")
    raise UserError(f"no file can be analyzed. {causes[min(causes)]}")


def _check_resources(count: int, gpus: float, can_grow: bool) -> None:
    """Ray Data would wait for ever for more CPUs or GPUs than the machine has."""
    import ray

    for kind, each, flag in (("CPU", 1, "--analyzers"), ("GPU", gpus, "--analyzer-gpus")):
        if count * each > (available := ray.cluster_resources().get(kind, 0)):
            lack = f"the analyzers need {count * each:g} {kind}s, and Ray has {available:g}"
            if not can_grow:
                raise UserError(f"{lack}: lower {flag}")
            print(f"Some may wait for the cluster to grow: {lack}.", file=sys.stderr)


@contextmanager
def _explaining_write_errors(out: Folder) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UserError(f"cannot write in {out.path}: {error}; change --out") from None
