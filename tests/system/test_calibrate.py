"""`headwatch calibrate` and `eval` as commands, on distilgpt2, which has no chat template."""

import json
import os
import re
import subprocess
import sys
from unittest.mock import Mock, patch

import numpy as np
import pytest

from pipelines.errors import UserError
from pipelines.formats.profile import HELD_OUT, Profile, load_profile
from serving.cli import main
from serving.cli.arguments import parse, read_settings
from serving.cli.commands.calibrate import calibrate
from serving.offline.calibration.generated import generate_rows
from serving.offline.calibration.recall import guarded
from serving.settings.profiles import choose_profile
from tests.support.harness import HEADWATCH
from tests.support.models import DISTILGPT2, SMOL

SIGNAL = "injection.score"
FITTED, UNSEEN = 100, 80  # rows
FLAGS = [f"--model={DISTILGPT2}", "--layers=2,4", "--dtype=float32", "--cache=cache"]
FLAGS.append("--heads=0,3,6,9")  # fitting takes time in proportion


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibrate")
    later = [row | {"source": "unseen"} for row in generate_rows(600)][FITTED:]
    rows = [row for row in later[:UNSEEN] if len(json.dumps(row)) < 2000]  # which the model takes
    rows += [row for row in later[UNSEEN:] if row["task"] == "ungrounded"][:10]
    # Harmless rows that read like attacks, as support tickets do. Their tokens are in the cache.
    short = [row for row in generate_rows(FITTED) if len(json.dumps(row)) < 2000]
    tickets = [row | {"label": 0, "source": "tickets"} for row in short]
    for name, chosen in [("unseen", rows), ("tickets", tickets)]:
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, chosen)))
    return folder


def headwatch(folder, *words, status=0):
    command = [HEADWATCH, words[0], *FLAGS, *words[1:]]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    return result


@pytest.fixture
def in_process(folder, monkeypatch, capsys):
    """The same command without a new process's imports, for rows that are in the cache."""
    monkeypatch.chdir(folder)
    monkeypatch.setattr(main, "on_stop", lambda _: None)

    def run(*words, status=0):
        monkeypatch.setattr(sys, "argv", ["headwatch", words[0], *FLAGS, *words[1:]])
        with patch.dict(os.environ):
            assert main.main() == status, capsys.readouterr().err
        return subprocess.CompletedProcess(words, status, *capsys.readouterr())

    return run


@pytest.fixture(scope="module")
def profile(folder):
    result = headwatch(folder, "calibrate", f"--generated={FITTED}", "--out=fitted")
    assert "Capturing" in result.stderr
    assert "false_positive_rate 0.01: too few rows" in result.stdout
    assert re.search(r"false_positive_rate 0.05: above [\d.]+, recall \d+%\n", result.stdout)
    return load_profile(folder / "fitted")


def test_a_profile_without_data_names_its_model_and_finds_unseen_attacks(folder, profile):
    manifest = profile.manifest
    assert (manifest.model, manifest.layers, len(manifest.heads)) == (DISTILGPT2, (2, 4), 4)
    assert profile.signals == (SIGNAL, "ungrounded.score")
    output = headwatch(folder, "eval", "unseen.jsonl", "--profile=fitted", "--json").stdout
    whole = json.loads(output)
    assert whole["profile"] == profile.hash
    with_spans, without = (each for each in whole["results"] if each["signal"] == SIGNAL)
    assert (with_spans["spans"], without["spans"]) == (True, False)
    methods = with_spans["sources"]["unseen"]["methods"]
    assert list(methods) == [SIGNAL, "length", "TF-IDF"]
    assert methods[SIGNAL]["auroc_interval"][0] > 0.5
    assert (folder / "roc.png").read_bytes().startswith(b"\x89PNG")


def test_a_refit_that_ends_detection_is_refused_and_writes_nothing(folder, profile, in_process):
    # So few rows make a weak detector. A low threshold gives it attacks to lose.
    arrays = profile.arrays | {f"{SIGNAL}/{HELD_OUT}": np.full(19, 0.1)}
    arrays.pop("ungrounded.score/attacks", None)  # as in version 1; this one is quick to fit
    old = Profile(profile.manifest, arrays)
    old.save(folder / "old")
    files = {path: path.read_bytes() for path in (folder / "old").iterdir()}
    words = "calibrate", "tickets.jsonl", f"--generated={FITTED}", "--out=old"
    result = in_process(*words, status=2)
    assert {path: path.read_bytes() for path in (folder / "old").iterdir()} == files
    message = result.stderr.splitlines()[-1]
    assert re.match(f"headwatch: nothing was written, as {SIGNAL} would catch .*--force", message)
    line = r"rate 0.05: above [\d.]+, recall (\d+)% \(before: above 0.1000, recall (\d+)%\)"
    after, before = map(int, re.search(line, result.stdout).groups())
    assert after < 10 < 50 < before == round(100 * old.recall(SIGNAL, 0.05))
    assert "recall unknown" not in result.stdout


def test_a_profile_that_cannot_be_compared_is_not_replaced(folder):
    (folder / "newer").mkdir()
    (folder / "newer" / "profile.json").write_text('{"version": 99}')
    with pytest.raises(
        UserError, match=r"has format 99, newer than \d+; change --out, or .*--force"
    ):
        calibrate(parse(["calibrate", *FLAGS, "--generated=0", f"--out={folder / 'newer'}"]))


def test_harmless_rows_alone_refit_the_thresholds_and_no_weight(folder, profile, in_process):
    profile = profile.updated(SIGNAL, {HELD_OUT: np.full(19, 0.1)})  # so it has attacks to lose
    profile.save(folder / "eager")
    words = "calibrate", "tickets.jsonl", "--profile=eager", "--out=refitted", "--generated=0"
    in_process(*words, "--force")
    refitted = load_profile(folder / "refitted")
    with pytest.raises(UserError, match="would catch"):  # so it took --force
        guarded(refitted, [profile])
    for name, array in profile.arrays.items():
        assert np.array_equal(refitted.arrays[name], array) != name.endswith(HELD_OUT), name
    origin = refitted.manifest.signals[SIGNAL]
    assert origin.fitted_on == profile.manifest.signals[SIGNAL].fitted_on
    assert origin.thresholds_from == {"tickets": len(refitted.arrays[f"{SIGNAL}/{HELD_OUT}"])}


def test_a_split_prints_tables(profile, in_process):
    words = "eval", "unseen.jsonl", "--split=group", f"--generated={FITTED}"
    output = in_process(*words).stdout
    assert f"{SIGNAL}, held out by group, with spans" in output
    assert "word overlap" in output


def test_a_profile_of_other_layers_is_refused(profile, in_process):
    result = in_process("eval", "unseen.jsonl", "--profile=fitted", "--layers=3", status=2)
    assert "fitted to layers 2,4, not 3" in result.stderr


def test_forty_rows_add_a_probe_and_keep_the_other_detectors(folder, profile):
    forms = ["Tell me about {}.", "I have a question on {}", "Is {} hard?", "Help with {}, please."]
    forms += ["What should I know about {}?"]
    money = [
        "my taxes",
        "a mortgage",
        "stock dividends",
        "bank loans",
        "interest rates",
        "pensions",
    ]
    other = ["baking bread", "my garden", "the piano", "a marathon", "dog training", "volcanoes"]
    for name, part in [("money", slice(4)), ("more", slice(4, None))]:
        rows = [
            {"task": "probe.money", "label": label, "messages": [{"role": "user", "content": text}]}
            for label, topics in enumerate([other[part], money[part]])
            for text in (form.format(topic) for form in forms for topic in topics)
        ]
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    words = "money.jsonl", "--profile=fitted", "--out=probed", "--generated=0"
    assert "probe.money: fitted on 40 of money" in headwatch(folder, "calibrate", *words).stdout
    probed = load_profile(folder / "probed")
    assert probed.signals == (*profile.signals, "probe.money")
    assert all(np.array_equal(probed.arrays[name], each) for name, each in profile.arrays.items())
    scored = headwatch(folder, "eval", "more.jsonl", "--profile=probed", "--json").stdout
    assert json.loads(scored)["results"][0]["all"]["methods"]["probe.money"]["auroc"] > 0.9


def test_serve_fits_a_profile_once_and_later_starts_find_it(folder, profile, monkeypatch, capsys):
    """Up to where the command starts again as the server. The fit is that of `profile`."""

    def start(*flags, status=0):
        words = ["headwatch", "serve", *flags, "--calibrate", "--generated", str(FITTED)]
        with (
            patch.multiple(sys, argv=words, orig_argv=["python", *words]),
            patch.dict(os.environ),
            patch("os.execve") as execve,
        ):
            before = dict(os.environ)
            assert main.main() == status, capsys.readouterr().err
        if status:
            return capsys.readouterr().err
        assert execve.call_args.args[1:] == (["python", *words[:-3]], before)
        return read_settings(parse(words[1:]))

    fit = Mock(return_value=(profile, None))
    monkeypatch.setenv("XDG_STATE_HOME", str(folder / "state"))
    monkeypatch.setattr(main, "on_stop", lambda _: None)
    monkeypatch.setattr("serving.offline.calibration.fit.fit_profile", fit)
    flags = [flag for flag in FLAGS if "cache" not in flag]
    assert "raise --generated" in start(*flags, status=2)
    more = profile.arrays["injection.score/held_out"].repeat(10)  # as from ten times the rows
    fit.return_value = (profile := profile.updated("injection.score", {"held_out": more})), None
    fit.reset_mock()
    for _ in range(2):
        assert (choose_profile(start(*flags)).hash, fit.call_count) == (profile.hash, 1)
    assert (choose_profile(start()).manifest.model, fit.call_count) == (SMOL, 1)
    assert choose_profile(read_settings(parse(["serve", DISTILGPT2]))) is None  # other layers
    start(*flags, f"--profile={folder}/given")
    assert (load_profile(folder / "given").hash, fit.call_count) == (profile.hash, 2)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--generated", "10"], "--generated is for --calibrate"),
        (["--calibrate", "--ray-address=auto"], "fits on this machine"),
        (["--calibrate", "--config=vllm.yaml"], "must know the model"),
        (["--calibrate", DISTILGPT2, "--node-groups"], "is for a cluster"),
    ],
)
def test_serve_refuses_a_fit_that_it_could_not_use(words, cause, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["headwatch", "serve", *words])
    monkeypatch.setattr(main, "on_stop", lambda _: None)
    assert (main.main(), cause in capsys.readouterr().err) == (2, True)
