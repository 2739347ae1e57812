"""A Ray of our own that contacts nothing outside the machine and leaves nothing behind."""

import ctypes
import os
import shutil
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from typing import NoReturn

import psutil

from pipelines.errors import UserError
from serving import garbage
from serving.embedded.ports import bind_inner_ports_to_loopback
from serving.embedded.signals import extend_shelter, sheltering
from serving.engine.cpu import NO_GPU

PR_SET_CHILD_SUBREAPER = 36
DAEMONS = ("gcs_server", "raylet")  # Ray starts neither again
_LEAVING = threading.RLock()  # the first thread to abandon the process gives the cause


@contextmanager
def embedded_ray(folder: Path) -> Iterator[None]:
    import ray

    # Orphans become this process's children, so that they can be found and ended.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # Ray asks three clouds' metadata services where it runs, unless its home has this file.
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    home = str(Path.home())
    os.environ.setdefault("PYTHONUSERBASE", f"{home}/.local")
    try:
        os.environ["HOME"] = str(folder)
        # Ray puts the working folder on its workers' path, where it could hide our packages.
        with chdir(folder), sheltering():
            _start_ray(folder, home)
        os.environ["HOME"] = home
        with _ending_with_ray(folder):
            yield
    finally:
        os.environ["HOME"] = home
        # Ray would wait a second for each to heed its SIGTERM. It needs only the daemons to end.
        _kill(child for child in psutil.Process().children() if child.name() not in DAEMONS)
        ray.shutdown()
        end_descendants()


@contextmanager
def _ending_with_ray(folder: Path) -> Iterator[None]:
    """A minute after its daemons die, Ray would abort this process and leave the engine running."""
    daemons = [child for child in psutil.Process().children() if child.name() in DAEMONS]
    done = threading.Event()

    def check() -> None:
        with suppress(psutil.NoSuchProcess):
            if all(daemon.status() != psutil.STATUS_ZOMBIE for daemon in daemons):
                return
        with _LEAVING:  # an interrupt may be what ended them
            try:
                print("Ray's own processes were ended, so Headwatch stops.", file=sys.__stderr__)
            finally:
                abandon(folder, 1)

    def watch() -> None:
        while not done.wait(1):
            check()

    (watcher := threading.Thread(target=watch, name="ray-watch", daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
        check()


def _start_ray(folder: Path, home: str) -> None:
    import ray

    try:
        ray.init(
            address="local",
            include_dashboard=False,
            logging_level="ERROR",
            # Ray would count "-1" as a GPU's name.
            num_gpus=0 if os.environ.get("CUDA_VISIBLE_DEVICES") == NO_GPU else None,
            runtime_env={
                # What a killed worker leaves behind goes with the folder.
                "env_vars": {"HOME": home, "TMPDIR": str(folder)},
                "worker_process_setup_hook": f"{__name__}.{prepare_worker.__name__}",
            },
            _temp_dir=str(folder),
        )
    except Exception as error:  # as Ray raises it, when a busy machine makes it miss a deadline
        raise UserError(f"Ray did not start; try again when less is running ({error})") from None


def prepare_worker() -> None:
    """Ray calls this in each worker as it starts."""
    garbage.pause_while_importing()
    bind_inner_ports_to_loopback()
    extend_shelter()


def abandon(folder: Path, status: int) -> NoReturn:
    """Exit without Ray's help, and leave no process and no file."""
    with _LEAVING:
        end_descendants()
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(status)


def end_descendants() -> None:
    while descendants := psutil.Process().children(recursive=True):
        _kill(descendants)
        psutil.wait_procs(descendants, timeout=1)


def _kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
