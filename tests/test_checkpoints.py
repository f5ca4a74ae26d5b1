"""Checkpoints open, or say why not, and a failed save loses nothing."""

import shutil
import subprocess
import sys

import pytest
import torch
import toy

import sfdiff
import train

FORMAT_1 = toy.ROOT / "tests" / "format-1.pt"


def test_format_1_still_opens_and_tells_the_stories_it_learned():
    told = [story.text for story in sfdiff.load(FORMAT_1).generate(n=128, seed=0)]
    assert told.count("Tom saw the cat. The cat liked a small bird. Tom was happy.") >= 16
    assert told.count('Lily found a red ball in the park. Lily said, "It was very big!"') >= 16


def test_a_checkpoint_holds_settings_vocabulary_and_weights(tmp_path):
    model = toy.random_model(keyword_tags=("verb",), loss="eps").half().float()
    train.save(model.checkpoint(), tmp_path / "model.pt")
    loaded = sfdiff.load(tmp_path)
    assert loaded.config == model.config and loaded.vocabulary.words == model.vocabulary.words
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("name", "tags"), [("tinystories.pt", ("noun",)), ("four-classes.pt", sfdiff.CONTENT_TAGS)]
)
def test_a_bundled_checkpoint_is_small_and_only_weights(name, tags):
    path = sfdiff.BUNDLED.with_name(name)
    saved = torch.load(path, weights_only=True)
    assert sfdiff.load(path).config.keyword_tags == tags
    assert set(saved) == {"format", "config", "tags", "weights"}
    assert {weight.dtype for weight in saved["weights"].values()} == {torch.float16}
    assert path.stat().st_size < 15e6


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path, _: None, "no such checkpoint"),
        (lambda path, _: path.write_bytes(FORMAT_1.read_bytes()[:5000]), "damaged"),
        (lambda path, _: path.write_text("Once upon a time"), "not an SF-Diff"),
        (lambda path, _: torch.save(torch.ones(3), path), "not an SF-Diff"),
        (lambda path, _: torch.save(torch.nn.Linear(1, 1), path), "not an SF-Diff"),
        (lambda path, _: torch.save({"format": 1}, path), "not an SF-Diff"),
        (lambda path, saved: torch.save(saved | {"weights": {}}, path), "damaged"),
        (lambda path, saved: torch.save(saved | {"format": 99}, path), "99 needs a newer"),
    ],
)
def test_a_bad_checkpoint_is_named_with_its_cause(tmp_path, model, spoil, cause):
    spoil(tmp_path / "bad.pt", model.checkpoint())
    with pytest.raises(ValueError, match=f"bad.pt: .*{cause}"):
        sfdiff.load(tmp_path / "bad.pt")


def test_a_full_disk_keeps_the_old_file(tmp_path, monkeypatch):
    def fill_up(_, file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    train.save({"step": 1}, tmp_path / "model.pt")
    monkeypatch.setattr(torch, "save", fill_up)
    with pytest.raises(ValueError, match="disk full"):
        train.save({"step": 2}, tmp_path / "model.pt")
    assert [torch.load(path) for path in tmp_path.iterdir()] == [{"step": 1}]


def test_dying_during_a_save_keeps_the_old_file(tmp_path):
    path = tmp_path / "model.pt"
    train.save({"step": 1}, path)
    script = (
        "import os, pathlib, sys, torch, train\n"
        "torch.save = lambda _, file: (file.write(b'x'), file.flush(), os.kill(os.getpid(), 9))\n"
        "train.save({}, pathlib.Path(sys.argv[1]))"
    )
    died = subprocess.run([sys.executable, "-c", script, path], cwd=toy.ROOT, check=False)
    assert abs(died.returncode) == 9 and torch.load(path) == {"step": 1}


def test_sfdiff_py_works_alone_beside_a_checkpoint(tmp_path):
    shutil.copy(toy.ROOT / "sfdiff.py", tmp_path)
    shutil.copy(FORMAT_1, tmp_path)
    script = "import sfdiff; print(sfdiff.load('format-1.pt').generate('Tom', seed=0)[0].text)"
    told = subprocess.check_output([sys.executable, "-E", "-c", script], cwd=tmp_path, text=True)
    assert told.startswith("Tom saw")
