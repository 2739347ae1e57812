"""The recording's files, and a rerun of them, without Ray or vLLM."""

import os
import random
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from pyarrow import fs

import pipelines
from analyzers.heads import Heads
from pipelines.batch import tables
from pipelines.batch.rerun import Rerun
from pipelines.errors import UserError
from pipelines.formats.profile import load_profile, shipped_profile
from pipelines.formats.snapshot import Layout
from pipelines.policy.clients import PolicyFile
from pipelines.policy.report import LATEST_WINDOWS
from pipelines.policy.rules import Policy
from pipelines.recording import file as recording
from pipelines.recording import writer
from pipelines.recording.file import Header, RecordedSequence, Trailer, Unreadable, read_sequence
from pipelines.recording.folder import Folder
from pipelines.recording.writer import PartialFile, RecordingWriter
from tests.pipelines.rig import as_json, new_report, segments_of
from tests.support.models import SMOL
from tests.support.oracle import exact_singular_values

SAMPLE = Path(__file__).parents[2] / "samples" / "recording-v1"
RESULTS = tables.results_schema(Rerun().signals)
HEADS = Heads((3, 7), (0, 1, 5), (0, 0, 2), 8, (0.35, 0.35))
ALWAYS = {"name": "always", "signal": "svd.sigma1", "above": -1, "action": "block"}


def rows_of(length, seed=0, dtype="float32", heads=HEADS):
    values = np.random.default_rng(seed).standard_normal((length, *heads.row_shape))
    return torch.tensor(values).to(getattr(torch, dtype))


def begin(name, dtype="float32", policy=None, layout=None):
    subject = new_report(sequence=name, id=f"cmpl-{name}").subject
    header = Header(
        subject=subject, prompt_length=5, policy=policy or Policy(), rank=2, svd_method="gram"
    )
    return PartialFile(layout or Layout(model="m", dtype=dtype, heads=HEADS), header)


def write(folder, partial_file, rows, segments=None, reason=None, interval=4, judged=False):
    folder = folder if isinstance(folder, RecordingWriter) else RecordingWriter(folder, 2**30)
    name = partial_file.header.subject.sequence
    for segment in segments_of(name, rows, 5, interval) if segments is None else segments:
        folder.add(partial_file, segment)
    report = new_report(partial_file.header.policy, name)
    report.end(reason)
    if judged:
        alone = RecordedSequence(
            partial_file.header, partial_file.layout, segments_of(name, rows, 5, 4), [], {}
        )
        report, _ = Rerun().judge(alone)
    folder.finish(
        partial_file, Trailer(output_ids=[*range(5, len(rows) + 1)], report=as_json(report))
    )
    return folder.folder / f"{partial_file.name}.arrows"


def read(path):
    return read_sequence(fs.LocalFileSystem(), str(path))


def assert_holds(sequence, rows):
    assert sequence.token_ids == list(range(len(rows)))
    for place, layer in enumerate(HEADS.layers):
        assert torch.equal(sequence.q(layer), rows[:, place, :3].transpose(0, 1))
        assert torch.equal(sequence.k(layer), rows[:, place, [3, 3, 4]].transpose(0, 1))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("seed", range(5))
def test_each_row_is_there_once_however_segments_cut_them(tmp_path, dtype, seed):
    draw, rows = random.Random(seed), rows_of(30, seed, dtype)
    write(tmp_path, begin("s", dtype), rows, segments_of("s", rows, 5, 4, draw))
    (sequence,) = pipelines.read_recording(tmp_path)
    assert_holds(sequence, rows)
    with pytest.raises(UserError, match="layer 4 was not watched: use one of 3, 7"):
        sequence.q(4)


def test_a_recording_of_version_1_opens_whole():
    (sequence,) = pipelines.read_recording(SAMPLE)
    assert_holds(sequence, rows_of(9, dtype="bfloat16"))
    assert (sequence.prompt_length, sequence.output_ids) == (5, [5, 6, 7, 8, 9])
    report, findings = Rerun().judge(sequence)
    values = [fired["value"] for fired in sequence.report["fired"]]
    assert [fired["value"] for fired in report.fired] == pytest.approx(values, 1e-4)
    assert (report.policy.hash, report.action) == (
        sequence.report["policy"],
        sequence.report["action"],
    )
    assert (report.status, report.action, report.fired[0]["rule"]) == ("checked", "block", "always")
    assert [finding.step for finding in findings] == [1, 4, 5]
    exact = exact_singular_values(sequence.q(7), sequence.k(7), 2)
    np.testing.assert_allclose(findings[-1].values["singular_values"][1], exact, rtol=1e-3)
    assert tables.result(report, findings, sequence.report)["sequences"][0]["id"] == "cmpl-s"


def test_a_recording_of_version_2_has_text_repeats_and_the_places_of_passages():
    (sequence,) = pipelines.read_recording(SAMPLE.with_name("recording-v2"))
    assert [segment.text for segment in sequence.segments] == [None, " word" * 3]
    report, findings = Rerun(profile=load_profile(SAMPLE.with_name("profile-v3"))).judge(sequence)
    assert findings[0].signals["tools.repeats"] == 4
    passages = [
        {"message": None, "field": "tools[0].description", "start": 50, "end": 100},
        {"message": 2, "start": 100, "end": 150},
    ]
    assert report.fired[0]["passages"] == sequence.report["fired"][0]["passages"] == passages
    results = pa.Table.from_pylist([tables.result(report, findings, sequence.report)], RESULTS)
    assert tables.rows(results, "fired")["passages"][0].as_py()[0] == passages[0]
    eager = PolicyFile(rules=[ALWAYS | {"signal": "injection.score"}])
    report, _ = Rerun(eager, load_profile(SAMPLE.with_name("profile-v3"))).judge(sequence)
    assert [each["end"] - each["start"] for each in report.fired[0]["passages"]] == [100, 100]


def test_a_file_that_is_cut_or_changed_anywhere_is_refused(tmp_path):
    path = write(tmp_path, begin("s"), rows_of(7))
    data, draw = path.read_bytes(), random.Random(0)
    assert pa.ipc.open_stream(data).read_all()["step"].to_pylist() == [1, 3, None]
    for at in [*range(0, len(data), 4), len(data) - 1]:
        changed = bytes([data[at] ^ 1 << draw.randrange(8)])
        for damaged, error in [
            (data[:at], Unreadable),
            (data[:at] + changed + data[at + 1 :], UserError),
        ]:
            path.write_bytes(damaged)
            with pytest.raises(error):
                read(path)


def test_foreign_files_are_named_and_skipped_and_a_newer_one_is_refused(tmp_path, monkeypatch):
    write(tmp_path / "monday", begin("s"), rows := rows_of(7))
    (tmp_path / "notes.txt").write_text("hello")
    (tmp_path / ".DS_Store").write_text("hidden")
    (tmp_path / "snapshot.arrows").write_bytes((SAMPLE.parent / "snapshot-v1.arrows").read_bytes())
    (tmp_path / os.fsdecode(b"caf\xe9")).touch()
    with pytest.warns(UserWarning, match="skipped") as warned:
        (sequence,) = pipelines.read_recording(tmp_path)
    assert_holds(sequence, rows)
    assert [str(w.message).split(":")[0].split("/")[-1] for w in warned] == [
        "caf\\xe9",
        "notes.txt",
        "snapshot.arrows",
    ]
    with monkeypatch.context() as patch:
        patch.setattr(recording, "VERSION", 3)
        path = write(tmp_path / "later", begin("t"), rows)
    with pytest.raises(UserError, match=f"{path}: recording format 3 is newer than 2; upgrade"):
        list(pipelines.read_recording(tmp_path / "later"))
    with pytest.raises(UserError, match="there is no"):
        pipelines.read_recording(tmp_path / "absent")


def test_the_cap_counts_what_was_there_and_room_that_is_freed_is_used(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SCAN_SECONDS", 0)
    first = write(tmp_path, begin("a"), rows := rows_of(20))
    folder = RecordingWriter(tmp_path, int(2.5 * first.stat().st_size))
    attempts = [begin(name) for name in "bcd"]
    paths = [write(folder, partial_file, rows) for partial_file in attempts[:2]]
    first.unlink()
    folder.next_scan = 0
    paths.append(write(folder, attempts[2], rows))
    assert [partial_file.dropped for partial_file in attempts] == [None, "cap", None]
    assert sorted(tmp_path.iterdir()) == [paths[0], paths[2]]
    assert folder.nbytes == sum(path.stat().st_size for path in tmp_path.iterdir())


def test_a_crash_leaves_a_hidden_draft_that_is_cleared_away_later(tmp_path):
    whole = write(tmp_path, begin("a"), rows := rows_of(9))
    RecordingWriter(tmp_path, 2**30).add(begin("b"), segments_of("b", rows, 5, 4)[0])
    (left,) = set(tmp_path.iterdir()) - {whole}
    assert len(list(pipelines.read_recording(tmp_path))) == 1
    write(tmp_path, begin("c"), rows)
    assert left.exists(), "it may be another replica's"
    (other := tmp_path / ".TODO-2024-01.draft").touch()
    for path in (left, whole, other):
        os.utime(path, (then := time.time() - writer.ABANDONED_SECONDS, then))
    write(tmp_path, begin("d"), rows)
    assert (left.exists(), whole.exists(), other.exists()) == (False, True, True)


@pytest.mark.parametrize(
    ("reason", "policy", "expected"),
    [
        (None, {"mode": "enforce", "rules": [ALWAYS]}, ("checked", "block", True, 1)),
        (None, {"rules": [ALWAYS]}, ("checked", "block", False, 3)),
        ("timeout", {}, ("unchecked", "allow", False, 3)),
        ("timeout", {"mode": "enforce"}, ("unchecked", "block", True, 3)),
        ("timeout", {"mode": "enforce", "on_unchecked": "allow"}, ("unchecked", "allow", False, 3)),
        ("cancelled", {"mode": "enforce"}, ("unchecked", "block", False, 3)),
    ],
)
def test_a_rerun_keeps_the_recorded_policy_and_what_was_unchecked(
    tmp_path, reason, policy, expected
):
    policy = Policy.model_validate(policy)
    path = write(tmp_path, begin("s", policy=policy), rows_of(9), reason=reason)
    report, _ = Rerun().judge(read(path))
    assert (report.status, report.action, report.enforced, report.windows) == expected
    assert report.policy.hash == policy.hash


def test_what_was_stopped_and_would_now_go_on_is_not_shown_as_clean(tmp_path):
    policy = Policy(mode="enforce", rules=[ALWAYS])
    sequence = read(write(tmp_path, begin("s", policy=policy), rows_of(5), judged=True))
    report, _ = Rerun(PolicyFile(mode="enforce")).judge(sequence)
    assert (report.status, report.action, report.enforced) == ("unchecked", "allow", False)


def test_many_results_make_few_row_groups_and_a_failed_run_replaces_nothing(tmp_path):
    (sequence,) = pipelines.read_recording(SAMPLE)
    result = tables.result(*Rerun().judge(sequence), sequence.report)
    with tables.writing(Folder.at(tmp_path), RESULTS) as writer:
        for _ in range(1000):
            writer.write(pa.Table.from_pylist([result], RESULTS))
    with pytest.raises(KeyboardInterrupt), tables.writing(Folder.at(tmp_path), RESULTS):
        raise KeyboardInterrupt
    written = pq.read_metadata(tmp_path / "windows.parquet")
    assert (written.num_rows, written.num_row_groups) == (3000, 2)
    assert {path.name for path in tmp_path.iterdir()} == set(tables.FILES.values())


def test_a_sequence_without_rows_or_with_nan_is_never_clean(tmp_path):
    empty = read(write(tmp_path, begin("a"), rows := rows_of(9), [], reason="overloaded"))
    assert empty.q(3).shape == (3, 0, 8)
    rows[6] = torch.nan
    spoilt = read(write(tmp_path, begin("b"), rows))
    assert [Rerun().judge(each)[0].reason for each in (empty, spoilt)] == [
        "overloaded",
        "non_finite",
    ]


def test_the_tables_have_the_windows_that_a_long_report_omits(tmp_path):
    count = LATEST_WINDOWS + 4
    sequence = read(write(tmp_path, begin("s"), rows_of(4 + count), interval=1))
    report, findings = Rerun().judge(sequence)
    results = pa.Table.from_pylist([tables.result(report, findings, sequence.report)], RESULTS)
    windows = tables.rows(results, "windows")
    assert as_json(report)["windows_omitted"] == 3
    assert windows["step"].to_pylist() == list(range(1, count + 1))
    assert windows["svd.ratio"].null_count == 3  # below length 8
    assert len(tables.rows(results, "heads")) == count * 6


def test_what_cannot_be_judged_is_refused(tmp_path):
    profile = shipped_profile(SMOL)
    manifest, rule = profile.manifest, {**ALWAYS, "signal": "injection.score"}
    heads = Heads(manifest.layers, manifest.heads, (0,) * 9, manifest.dim, (1.0,) * 4)
    layout = Layout(model=manifest.model, dtype="float32", heads=heads)
    other = read(write(tmp_path, begin("a"), rows_of(9)))
    for sequence, rerun, cause in [
        (other, Rerun(PolicyFile(rules=[{**ALWAYS, "layer": 1}])), "watched layers are 3, 7"),
        (other, Rerun(PolicyFile(rules=[rule])), "needs a profile"),
        (other, Rerun(profile=profile), "fitted to HuggingFaceTB/SmolLM2-135M-Instruct, not m"),
        (
            replace(other, layout=layout),
            Rerun(PolicyFile(rules=[rule], untrusted_roles=["system"])),
            r"untrusted_roles: \[tool, user]",
        ),
    ]:
        with pytest.raises(UserError, match=cause):
            rerun.judge(sequence)
