import json
import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import try_to_load_from_cache

from analyzers.detectors import injection
from analyzers.detectors.detector import score
from pipelines.errors import UserError
from pipelines.formats import profile as profiles
from pipelines.formats.identity import weights_digest
from pipelines.formats.profile import load_profile, shipped_profile, threshold
from tests.pipelines.planted import SIGNAL, example, profile
from tests.support.models import GPT2, SMOL

SAMPLES = Path(__file__).parents[2] / "samples"


def changed(**fields):
    return replace(profile(), manifest=profile().manifest.model_copy(update=fields))


@pytest.mark.parametrize(
    ("version", "name", "recall"),
    [(1, "4d8b48f3e6dd", None), (2, "baf22ce68f33", 0.9), (3, "1f557b039d84", 0.9)],
)
def test_the_sample_of_each_format_loads_whole_and_detects(tmp_path, version, name, recall):
    folder = SAMPLES / f"profile-v{version}"
    sample = load_profile(folder)
    assert (sample.manifest.version, sample.hash) == (version, name)
    assert sample.recall(SIGNAL, 0.01) == recall
    sample.save(tmp_path)
    assert all(
        path.read_bytes() == (tmp_path / path.name).read_bytes() for path in folder.iterdir()
    )
    assert sample.signals == (SIGNAL, *["probe.topic"] * (version == 3))
    assert sample.threshold(SIGNAL, 0.01) == 0.197
    weights = sample.weights(SIGNAL)
    assert ("taps" in weights) == (version == 3)
    assert score(injection, weights, example(1)) < 0.2
    assert score(injection, weights, example(1, guilty=1)) > 0.5


def test_an_old_profile_gives_the_scores_that_its_release_gave():
    weights = load_profile(SAMPLES / "profile-v1").weights(SIGNAL)
    cases = example(1), example(1, guilty=1), example(2, 400)
    cases += (replace(cases[1], untrusted=cases[1].untrusted * 2),)
    scores = [score(injection, weights, case) for case in cases]
    assert scores == pytest.approx([0.0121103, 0.9820889, 0.0220146, 0.9244401], abs=1e-6)


def test_a_profile_survives_saving_and_pickling_and_replaces_the_last(tmp_path):
    changed(model="earlier").save(tmp_path)
    (tmp_path / "notes.txt").touch()
    profile().save(tmp_path)
    names = {"notes.txt", "profile.json", f"detectors-{profile().hash}.safetensors"}
    assert {path.name for path in tmp_path.iterdir()} == names
    assert pickle.loads(pickle.dumps(load_profile(tmp_path))).hash == profile().hash
    assert changed(model="earlier").hash != profile().hash


def test_a_save_that_fails_half_way_leaves_the_old_profile(tmp_path, monkeypatch):
    profile().save(tmp_path)
    write = profiles._write

    def full(path, content):
        if path.suffix == ".json":
            raise OSError("No space left on device")
        write(path, content)

    monkeypatch.setattr(profiles, "_write", full)
    with pytest.raises(OSError, match="No space"):
        changed(model="later").save(tmp_path)
    assert load_profile(tmp_path).hash == profile().hash


def edit(**fields):
    return lambda data: json.dumps(json.loads(data) | fields).encode()


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("*.json", None, "cannot read .*profile.json"),
        ("*.json", lambda data: data[:40], "profile.json is damaged"),
        ("*.json", lambda _: b"[]", "is not a profile"),
        ("*.json", edit(version=4, layers=None), "format 4, newer than 3"),
        ("*.json", edit(layers="all"), "is not a profile .layers"),
        ("*.json", edit(layers=[1, 2]), "has changed"),
        ("*.json", edit(hash="a\0b"), "is not a profile .hash"),
        ("*.safetensors", None, "cannot read .*safetensors"),
        ("*.safetensors", lambda data: data[:-9], "safetensors is damaged"),
        ("*.safetensors", lambda _: pickle.dumps({}), "safetensors is damaged"),
        ("*.safetensors", lambda data: data[:-1] + b"\x7f", "has changed"),
    ],
)
def test_a_bad_file_is_named(tmp_path, pattern, damage, message):
    profile().save(tmp_path)
    (path,) = tmp_path.glob(pattern)
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(UserError, match=message):
        load_profile(tmp_path)


def test_a_threshold_keeps_its_rate_on_new_scores():
    trials = np.random.default_rng(0).random((4000, 149))
    rates = [1 - threshold(scores, 0.02, SIGNAL) for scores in trials]
    assert np.mean(rates) == pytest.approx(0.02, abs=0.001)


def test_too_few_rows_for_a_rate_are_refused():
    assert profile().threshold(SIGNAL, 0.005) == 0.198
    with pytest.raises(UserError, match="needs 999 held-out harmless rows, and there are 199"):
        profile().threshold(SIGNAL, 0.001)
    with pytest.raises(UserError, match=r"no held-out scores of svd\.ratio"):
        profile().threshold("svd.ratio", 0.01)


def test_a_mismatch_names_its_cause():
    mismatch = profile().mismatch
    for spelling in ("org/Model", "ORG/model/", "/hub/models--org--Model/snapshots/1f"):
        assert mismatch(spelling, (1, 3), (0, 1)) is None
    assert "org/Model, not org/other" in mismatch("org/other", (1, 3), (0, 1))
    assert "layers 1,3, not 1" in mismatch("org/Model", (1,), (0, 1))
    assert "heads 0,1, not 0" in mismatch("org/Model", (1, 3), (0,))


def test_weights_count_for_more_than_names(tmp_path):
    first, copy = tmp_path / "first", tmp_path / "copy"
    first.mkdir()
    (first / "model.safetensors").write_bytes(b"weights")
    shutil.copytree(first, copy)
    fitted = changed(model=str(first), weights_digest=weights_digest(str(first)))
    assert fitted.mismatch(str(copy), (1, 3), (0, 1)) is None
    (first / "model.safetensors").write_bytes(b"tuned weights")
    assert "other weights" in fitted.mismatch(str(first), (1, 3), (0, 1))


def test_the_default_model_has_a_profile_under_any_name(tmp_path):
    shipped = shipped_profile(SMOL)
    assert shipped.mismatch(SMOL, (7, 15, 22, 29), range(9)) is None
    assert 0 < shipped.threshold(SIGNAL, 0.01) < 1
    origin = shipped.manifest.signals[SIGNAL]
    assert "reports" not in {*origin.fitted_on, *origin.thresholds_from}  # it is for scoring alone
    (tmp_path / "model.safetensors").symlink_to(try_to_load_from_cache(SMOL, "model.safetensors"))
    assert shipped_profile(str(tmp_path)).hash == shipped.hash
    assert shipped_profile(GPT2) is None


def test_the_larger_model_has_one_for_its_default_layers():
    shipped = shipped_profile(name := "HuggingFaceTB/SmolLM2-360M-Instruct")
    assert shipped.mismatch(name, (8, 16, 24, 31), range(15)) is None
    assert 0 < shipped.threshold(SIGNAL, 0.01) < 1
