"""The Ray Data job that reruns a recording. Each analyzer reads its files itself."""

import logging
import warnings
from collections.abc import Iterator

import pyarrow as pa
import ray
import torch
from pyarrow import fs

from pipelines.batch import tables
from pipelines.batch.rerun import Rerun
from pipelines.errors import UserError
from pipelines.recording.file import read_sequence

FILES_PER_TASK, MAX_TASKS = 8, 10_000
BLOCK_BYTES = 4 * 2**20
WAITING_BYTES_PER_ANALYZER = 16 * BLOCK_BYTES  # of results that are not yet written


class FileAnalyzer:
    def __init__(self, filesystem: fs.FileSystem, rerun: Rerun) -> None:
        self.filesystem = filesystem
        self.rerun = rerun
        self.schema = tables.results_schema(rerun.signals)

    def __call__(self, batch: pa.Table) -> Iterator[pa.Table]:
        for path in batch["item"].to_pylist():
            try:
                sequence = read_sequence(self.filesystem, path)
                result = tables.result(*self.rerun.judge(sequence), sequence.report)
            except UserError as error:
                result = {"skipped": str(error)}
            except torch.OutOfMemoryError:
                result = {"skipped": "the GPU has no room for it; give --analyzer-gpus 0"}
            yield pa.Table.from_pylist([result | {"path": path}], self.schema)


def rerun_files(
    filesystem: fs.FileSystem,
    paths: list[str],
    rerun: Rerun,
    analyzers: int,
    gpus: float,
    heal: bool,
) -> Iterator[pa.Table]:
    """Tables of `tables.results_schema`, in the order of `paths`. `gpus` are for each analyzer.

    With `heal`, Ray replaces lost analyzers. On one machine they would just run out of memory.
    """
    context = ray.data.DataContext.get_current()
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    context.enable_progress_bars = context.print_on_execution_start = False
    context.target_max_block_size = BLOCK_BYTES
    context.execution_options.preserve_order = True
    context.execution_options.resource_limits = ray.data.ExecutionResources.for_limits(
        object_store_memory=analyzers * WAITING_BYTES_PER_ANALYZER
    )
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # and has no successor yet
    tasks = min(-(-len(paths) // FILES_PER_TASK), MAX_TASKS)
    results = ray.data.from_items(paths, override_num_blocks=tasks).map_batches(
        FileAnalyzer,
        fn_constructor_args=(filesystem, rerun),
        compute=ray.data.ActorPoolStrategy(size=min(analyzers, tasks)),
        batch_format="pyarrow",
        batch_size=1,
        num_cpus=1,
        num_gpus=gpus,
        **({} if heal else {"max_restarts": 0}),
    )
    try:
        yield from results.iter_batches(batch_size=None, batch_format="pyarrow")
    except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
        cure = "each needs memory for its longest sequence, so give fewer --analyzers"
        raise UserError(f"an analyzer has died ({type(error).__name__}); {cure}") from None
