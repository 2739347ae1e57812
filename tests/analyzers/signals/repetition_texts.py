"""Seeded texts for the repetition signal's tests and benchmark. They are model-labelled."""

import csv
import io
import json
from collections.abc import Callable
from random import Random

import yaml

Rows = list[dict]
FIELDS = {
    "name": ["Alice", "Bob Smith", "Zoë", "Doe, Jane"],
    "status": ["ok", "in stock", "N/A", ""],
    "price": [0, 9.99, 1200, -1],
    "active": [True, False, None],
    "date": ["2024-01-01", "12:30"],
    "note": ["The parcel was left at the door, as agreed.", 'He said "no"', "none"],
}
SENTENCES = [
    "Step {}: check the file again.",
    "Attempt {} failed.",
    "Round {}:\n",
    "I will try again, this is attempt number {}.",
    "Let me open report_{}.txt and look for the error.",
    "The test failed. I need to fix line {}. Let me run it again.",
    "Day {}: I woke up, I went to work, and I came home.",
    "{}. Check that the door is locked and the light is off.",
    "- **Round {}**: ask the user for more details",
    "第{}步：再次检查文件。",
]
FRAMES = [
    "I think that the answer is {}.",
    "The {} dog ran across the field and came back.",
    "It was very {}, and nobody knew why.",
    'She said, "I am so {} today."',
]
WORDS = "red old big calm wrong slow happy odd dark tiny loud wet kind late plain bold".split()  # noqa: SIM905


def delimited(rows: Rows, delimiter: str = ",", header: bool = True, **options) -> str:
    writer = csv.writer(file := io.StringIO(), delimiter=delimiter, **options)
    writer.writerows([rows[0]] * header + [row.values() for row in rows])
    return file.getvalue()


def lines(rows: Rows, start: str, between: str, end: str, ruler: str = "") -> str:
    cells = [rows[0], *[[ruler] * len(rows[0])] * bool(ruler), *(row.values() for row in rows)]
    return "".join(start + between.join(map(str, each)) + end for each in cells)


def zeros(rows: Rows) -> list[list[int]]:
    return [[0] * len(rows[0]) ** 2] * len(rows)


FORMATS: dict[str, Callable[[Rows], str]] = {
    "JSON": json.dumps,
    "compact JSON": lambda rows: json.dumps(rows, separators=(",", ":")),
    "indented JSON": lambda rows: json.dumps({"items": rows}, indent=2, ensure_ascii=False),
    "nested JSON": lambda rows: json.dumps([{"row": row, "tags": []} for row in rows], indent=4),
    "JSON lines": lambda rows: "\n".join(map(json.dumps, rows)),
    "JSON values": lambda rows: json.dumps([[*rows[0].values()][-1]] * len(rows)),
    "JSON arrays": lambda rows: json.dumps([[*row.values()] for row in rows]),
    "JSON matrix": lambda rows: json.dumps(zeros(rows)[:16]),
    "Python": lambda rows: f"rows = {rows!r}",
    "YAML": lambda rows: yaml.safe_dump([*map(dict, rows)], sort_keys=False),
    "Markdown": lambda rows: lines(rows, "| ", " | ", " |\n", "---"),
    "bare Markdown": lambda rows: lines(rows, "", " | ", "\n", "---"),
    "HTML": lambda rows: lines(rows, "<tr><td>", "</td><td>", "</td></tr>"),
    "indented HTML": lambda rows: lines(rows, "<tr>\n  <td>", "</td>\n  <td>", "</td>\n</tr>\n"),
    "LaTeX": lambda rows: lines(rows, "", " & ", " \\\\\n"),
    "CSV": lambda rows: delimited(rows, lineterminator="\n"),
    "quoted CSV": lambda rows: delimited(rows, quoting=csv.QUOTE_ALL),
    "CSV with semicolons": lambda rows: delimited(rows, ";", header=False),
    "TSV": lambda rows: delimited(rows, "\t", lineterminator="\n"),
    "plain matrix": lambda rows: "\n".join(" ".join(map(str, row)) for row in zeros(rows)[:16]),
}


def structure(random: Random, form: str, counting: bool = False) -> str:
    """5 to 50 rows that are equal, or that differ only by their id."""
    keys, count = random.sample([*FIELDS], random.randint(2, 4)), random.randint(5, 50)
    row = {key: random.choice(FIELDS[key]) for key in keys}
    text = FORMATS[form]([{"id": n} | row if counting else row for n in range(count)])
    return random.choice(["{}", "Here is the data:\n\n{}\n", "```\n{}\n```\nDone."]).format(text)


def counting_loop(random: Random, sentence: str) -> str:
    first = random.choice([1, 12, 95])
    return random.choice([" ", "\n", "\n\n"]).join(map(sentence.format, range(first, first + 16)))


def varying_loop(random: Random, frame: str) -> str:
    return random.choice([" ", "\n"]).join(map(frame.format, random.sample(WORDS, len(WORDS))))
