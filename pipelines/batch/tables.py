"""What `headwatch analyze` writes: `reports.jsonl`, and the same as four Parquet tables."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from pipelines.formats.finding import Finding
from pipelines.policy.report import Report
from pipelines.recording.folder import Folder

REPORTS = "reports.jsonl"
GROUP_BYTES = 16 * 2**20  # Parquet keeps a footer in memory for each row group, so few are made
TABLE_OVERHEAD_BYTES = 4096  # what Arrow needs around a table's buffers
RECORDED = ("policy", "profile", "status", "reason", "action", "enforced")  # of the live report
TEXT, INTEGER, NUMBER, NUMBERS = pa.string(), pa.int64(), pa.float64(), pa.list_(pa.float64())
KEY = {"request": TEXT, "choice": INTEGER, "passes": INTEGER}
WINDOW = KEY | {"step": INTEGER, "length": INTEGER}
HEAD = {"layer": INTEGER, "head": INTEGER}
PASSAGE = {"message": INTEGER, "field": TEXT, "start": INTEGER, "end": INTEGER}
VERDICT = dict.fromkeys(RECORDED, TEXT) | {"enforced": pa.bool_(), "rules": pa.list_(TEXT)}
TABLES = {
    "sequences": KEY
    | {"id": TEXT, "trace_id": TEXT, "created": pa.timestamp("s", "UTC"), "model": TEXT}
    | {"client": TEXT, "user": TEXT}
    | VERDICT
    | {f"recorded_{name}": kind for name, kind in VERDICT.items()}
    | {"redactions": pa.list_(pa.struct(PASSAGE))},
    "windows": WINDOW,  # `results_schema` adds the rest
    "heads": WINDOW
    | HEAD
    | {"singular_values": NUMBERS, "ratio": NUMBER, "slope": NUMBER, "trend": TEXT}
    | {"lsh_fraction": NUMBER, "lsh_mass": NUMBER},
    "fired": KEY
    | {"rule": TEXT, "signal": TEXT, "step": INTEGER, "value": NUMBER, "threshold": NUMBER}
    | HEAD
    | {"evidence": pa.struct({"start": INTEGER, "end": INTEGER})}
    | {"passages": pa.list_(pa.struct(PASSAGE))},
}
FILES = {REPORTS: REPORTS} | {name: f"{name}.parquet" for name in TABLES}


def results_schema(signals: Iterable[str]) -> pa.Schema:
    """A row for each recorded file: why it was skipped, or its report and its tables' rows."""
    windows = WINDOW | dict.fromkeys(signals, NUMBER) | {"fingerprint": NUMBERS, "manifold": TEXT}
    tables = TABLES | {"windows": windows}
    lists = {name: pa.list_(pa.struct(columns)) for name, columns in tables.items()}
    return pa.schema({"path": TEXT, "skipped": TEXT, REPORTS: pa.large_binary()} | lists)


def result(report: Report, findings: list[Finding], live: dict[str, Any]) -> dict[str, Any]:
    """A row of `results_schema`. `live` is the report that was recorded."""
    recorded = {name: live[name] for name in RECORDED} | {"rules": _rules(live)}
    text = {name: live[name] for name in ("prompt_length", "tokens", "removed") if name in live}
    line = report.to_json() | text | {"recorded": recorded}
    # The round trip through JSON turns NaN, an undefined number, into null.
    brief, windows = orjson.loads(
        orjson.dumps([report.to_json(windows=False), [finding.to_json() for finding in findings]])
    )
    key = {name: brief[name] for name in KEY}
    then = {f"recorded_{name}": value for name, value in recorded.items()}
    return {
        REPORTS: orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE),
        "sequences": [brief | {"rules": _rules(brief)} | then],
        "windows": [key | window | window["signals"] for window in windows],
        "heads": [key | window | head for window in windows for head in window["heads"]],
        "fired": [key | fired for fired in brief["fired"]],
    }


def _rules(report: dict[str, Any]) -> list[str]:
    return sorted({fired["rule"] for fired in report["fired"]})


def rows(results: pa.Table, table: str) -> pa.Table:
    return pa.Table.from_struct_array(results[table].combine_chunks().flatten())


class Writer:
    """Gathers each table's rows until they are enough for a Parquet row group."""

    def __init__(self, files: dict[str, Any]) -> None:
        self.files = files
        self.waiting: dict[str, list[pa.Table]] = {name: [] for name in TABLES}
        self.nbytes = 0

    def write(self, results: pa.Table) -> None:
        self.files[REPORTS].writelines(results[REPORTS].drop_null().to_pylist())
        for name in TABLES:
            self.waiting[name].append(table := rows(results, name))
            self.nbytes += table.get_total_buffer_size() + TABLE_OVERHEAD_BYTES
        if self.nbytes > GROUP_BYTES:
            self.flush()

    def flush(self) -> None:
        for name, waiting in self.waiting.items():
            if any(map(len, waiting)):
                self.files[name].write_table(pa.concat_tables(waiting))
            waiting.clear()
        self.nbytes = 0


@contextmanager
def writing(folder: Folder, results: pa.Schema) -> Iterator[Writer]:
    """The files of an earlier run stay as they are until this one is complete."""
    with folder.staging() as staging, ExitStack() as stack:
        files = {REPORTS: stack.enter_context((staging / REPORTS).open("wb"))}
        for name in TABLES:
            columns = pa.schema(results.field(name).type.value_type)
            parquet = pq.ParquetWriter(staging / FILES[name], columns)
            files[name] = stack.enter_context(parquet)
        yield (writer := Writer(files))
        writer.flush()
