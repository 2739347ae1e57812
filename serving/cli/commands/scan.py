"""`headwatch scan`: sends files to `/v1/scan`, and prints each passage with its file and line."""

import json
import re
import sys
from argparse import Namespace
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import redirect_stdout
from io import StringIO
from typing import Any, NamedTuple

from serving.cli.connection import Connection, TooLarge, connect
from serving.cli.files import File, find_files, read
from serving.console import printable, progress

BATCH_FILES, BATCH_CHARACTERS = 64, 2**15  # a longer file goes alone
FOUND, INCOMPLETE = 1, 2  # exit statuses
LINE_END = re.compile(r"\r\n?|\n")


class Result(NamedTuple):
    """Of one file, as `--json` prints it."""

    path: str
    status: str
    problem: str | None  # why it is unchecked
    rules: Sequence[str] = ()
    passages: Sequence[dict[str, Any]] = ()


def scan(args: Namespace) -> int:
    files, out = find_files(args.files), sys.stdout
    counts: Counter[str] = Counter()
    # A server of our own logs its reports to stdout.
    with (
        redirect_stdout(StringIO()),
        connect(args, scans=True) as server,
        progress("Scanning", lambda: f"{counts['done']:,} of {len(files):,} files are done"),
    ):
        for batch in batches(map(read, files)):
            for result in judge(server, batch):
                for line in [json.dumps(result._asdict())] if args.json else lines(result):
                    print(line, file=out, flush=True)
                if result.problem:
                    line = f"{printable(result.path)}: not checked: {result.problem}"
                    print(line, file=sys.__stderr__, flush=True)
                counts.update(done=1, found=bool(result.rules), unchecked=bool(result.problem))
    summary = "Files: {:,}. With findings: {:,}. Not checked: {:,}."
    print(summary.format(counts["done"], counts["found"], counts["unchecked"]), file=sys.stderr)
    return FOUND if counts["found"] else INCOMPLETE if counts["unchecked"] else 0


def batches(files: Iterable[File]) -> Iterator[list[File]]:
    batch: list[File] = []
    for file in files:
        size = sum(len(each.text) for each in (*batch, file))
        if batch and (len(batch) == BATCH_FILES or size > BATCH_CHARACTERS):
            yield batch
            batch = []
        batch.append(file)
    yield batch


def judge(server: Connection, batch: list[File]) -> list[Result]:
    """A result for each file, in their order."""
    results = {file: Result(file.path, "unchecked", file.problem) for file in batch}
    if readable := [file for file in batch if not file.problem]:
        try:
            answer = server.post("/v1/scan", {"input": [file.text for file in readable]})
        except TooLarge as error:
            return [each._replace(problem=each.problem or str(error)) for each in results.values()]
        with server.reading("no result for each file"):
            for file, verdict in zip(readable, answer["results"], strict=True):
                results[file] = _result(file, verdict, printable(answer["id"]))
    return [*results.values()]


def _result(file: File, verdict: Any, report: str) -> Result:
    line_ends = [match.end() for match in LINE_END.finditer(file.text)]
    passages = []
    for each in verdict["passages"]:
        text = file.text[each["start"] : each["end"]]
        start, text = each["end"] - len(text.lstrip() or text), text.strip() or text
        line = 1 + bisect_right(line_ends, start)
        passages.append({"line": line, "start": start, "end": start + len(text), "text": text})
    checked = verdict["status"] == "checked"
    problem = None if checked else f"the server did not judge all of it; see its report {report}"
    return Result(file.path, verdict["status"], problem, verdict["rules"], passages)


def lines(result: Result) -> Iterator[str]:
    for passage in result.passages:
        yield printable(f"{result.path}:{passage['line']}: {passage['text']}")
    if result.rules and not result.passages:
        yield printable(f"{result.path}: {', '.join(result.rules)} fired on the file as a whole")
