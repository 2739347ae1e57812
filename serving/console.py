"""What the terminal shows: progress, users' text, and one cause if a start fails."""

import io
import itertools
import logging
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from tempfile import NamedTemporaryFile

import regex

from pipelines.errors import UserError

REMINDER_SECONDS = (10, 20, 30, 60)  # between two reminders. The last pause repeats
TROUBLE = re.compile(r"\bERROR\b|Traceback \(|Process EngineCore")
CAUSE = re.compile(r"\w(?:Error|Exception): (?!Traceback|.*root cause above)(.+)")
# A progress bar of tqdm's. The groups are its text up to the percent sign, and the percentage.
BAR = re.compile(r"(?:^|\r)([^\r\n]*?(\d+)%)(?:\|[^|]*| Completed )\| \S+/\S+ \[[^]]*] *")
UNSEEN = regex.compile(r"(?! )[\p{Other}\p{Separator}\p{Default_Ignorable_Code_Point}]")


def printable(text: str) -> str:
    """One line, with an escape for each character that a terminal would obey or not show."""
    return UNSEEN.sub(lambda match: ascii(match[0])[1:-1], text)


@contextmanager
def progress(work: str, detail: Callable[[], str] = str) -> Iterator[None]:
    """Names the `work`, and prints reminders with the time and `detail()` while the block runs."""
    done, started = threading.Event(), time.monotonic()

    def remind() -> None:
        for pause in itertools.chain(REMINDER_SECONDS, itertools.repeat(REMINDER_SECONDS[-1])):
            if done.wait(pause):
                return
            line = f"{work}: {time.monotonic() - started:.0f} s so far"
            print(
                f"{line} ({more})" if (more := detail()) else line, file=sys.__stderr__, flush=True
            )

    print(f"{work}...", file=sys.__stderr__, flush=True)
    threading.Thread(target=remind, daemon=True).start()
    try:
        yield
    finally:
        done.set()


@contextmanager
def quiet() -> Iterator[None]:
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


class StartLog(io.TextIOBase):
    """Stands in for stderr, where Ray prints its workers' logs, and holds back their tracebacks.

    It also removes their progress bars, since Ray would print each redrawing as a new line.
    """

    def __init__(self) -> None:
        self.stream = sys.stderr
        self.held: list[str] = []  # everything since the first sign of trouble
        self.starting = True
        self.bar = ""  # the latest bar, as "Loading: 25%". Empty once it is full
        self.after_bar = False  # blank lines that follow a bar are dropped with it

    def write(self, text: str) -> int:
        for label, percent in BAR.findall(text):
            self.bar, self.after_bar = "" if percent == "100" else " ".join(label.split()), True
        rest = BAR.sub("", text)
        if rest.strip() or not self.after_bar:
            self.after_bar = False
            if self.starting and (self.held or TROUBLE.search(rest)):
                self.held.append(rest)
            else:
                self.stream.write(rest)
        return len(text)

    def flush(self) -> None:
        self.stream.flush()

    def succeeded(self) -> None:
        self.starting = False
        self.stream.writelines(self.held)

    def failure(self, message: str) -> UserError:
        """Saves the held log and Serve's `message` to a file, and names their last exception."""
        text = "".join([*self.held, message])
        with NamedTemporaryFile("wb", prefix="headwatch-", suffix=".log", delete=False) as file:
            file.write(text.encode(errors="replace"))
        cause = (CAUSE.findall(text) or [message])[-1]
        return UserError(f"could not start: {cause} (the details are in {file.name})")
