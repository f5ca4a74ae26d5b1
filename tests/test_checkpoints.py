"""Checkpoints open, or say why not, and a failed save loses nothing."""

import shutil
import subprocess
import sys

import pytest
import torch
import toy

import corpus
import sfdiff
import train

FORMAT_1 = toy.ROOT / "tests" / "format-1.pt"


def test_format_1_still_opens_and_tells_the_stories_it_learned():
    told = [story.text for story in sfdiff.load(FORMAT_1).generate(n=128, seed=0)]
    assert told.count("Tom saw the cat. The cat liked a small bird. Tom was happy.") >= 16
    assert told.count('Lily found a red ball in the park. Lily said, "It was very big!"') >= 16


def test_format_2_still_opens_and_tells_the_stories_it_learned():
    told = [s.text for s in sfdiff.load(FORMAT_1.with_name("format-2.pt")).generate(n=256, seed=0)]
    tom = told.count("Tom saw the cat. The cat liked a small bird. Tom was happy.")
    lily = told.count('Lily found a red ball in the park. Lily said, "It was very big!"')
    assert min(tom, lily) >= 8 and tom + lily >= 200


@pytest.fixture
def released_run(tmp_path, monkeypatch):
    """Stopped at step 20 of 24. Its text has "Mr." and "3.50", which format 1 cut differently."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FORMAT_1.with_name("format-1-run"), "out")
    stories = [f"{story} Mr. Ben had 3.50." for story in toy.stories(60)]
    for name in ("stories.txt", "other.txt"):
        (tmp_path / name).write_text("\n<|endoftext|>\n".join(stories) + "\n")
    return torch.load("out/resume.pt")


def test_a_format_1_run_resumes_whole(released_run, capsys):
    train.main(["--resume", "--steps", "20"])  # no step is left, so nothing may change
    now = torch.load("out/resume.pt")
    assert "reads the run's text differently" in capsys.readouterr().err
    assert (now["format"], now["step"], now["settings"]["batch"]) == (sfdiff.FORMAT, 20, 8)
    assert now["settings"]["recipe"] == 1
    assert not now["weights"].pop("scaffolder.ahead_in.weight").any()
    torch.testing.assert_close(now["weights"], released_run["weights"], atol=0, rtol=0)
    for ours, theirs in zip(now["optimizers"], released_run["optimizers"], strict=True):
        states = (list(optimizer["state"].values()) for optimizer in (ours, theirs))
        torch.testing.assert_close(*states, atol=0, rtol=0)
    train.main(["--resume", "--steps", "24"])
    steps = [int(s["step"]) for s in torch.load("out/resume.pt")["optimizers"][1]["state"].values()]
    assert sorted(steps) == [4] + [24] * (len(steps) - 1)


def test_a_format_1_run_on_a_table_without_a_header_resumes(released_run, tmp_path):
    (tmp_path / "rows.csv").write_text("\n\n".join(toy.stories(60)))
    released_run["settings"]["data"] = ["rows.csv"]
    torch.save(released_run, "out/resume.pt")
    for steps in ("21", "22"):
        train.main(["--resume", "--steps", steps])
    assert torch.load("out/resume.pt")["step"] == 22


def test_a_format_1_run_refuses_another_file(released_run):
    with pytest.raises(SystemExit, match="other data"):
        train.main(["--resume", "--data", "other.txt"])


def flip_a_bit(path, saved):
    torch.save(saved, path)
    raw = bytearray(path.read_bytes())
    raw[raw.index(saved["weights"]["filler.word_table.weight"].numpy().tobytes())] ^= 1
    path.write_bytes(raw)


def nans(saved):
    return {name: weight * torch.nan for name, weight in saved["weights"].items()}


def test_a_missing_device_is_named():
    with pytest.raises(ValueError, match="device cuda:99"):
        sfdiff.load(FORMAT_1, device="cuda:99")


def test_a_checkpoint_holds_settings_vocabulary_and_weights(tmp_path):
    model = toy.random_model(keyword_tags=("verb",), loss="eps").half().float()
    corpus.save(sfdiff.checkpoint(model), tmp_path / "model.pt")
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
        (lambda path, saved: flip_a_bit(path, saved), "damaged"),
        (lambda path, saved: torch.save(saved | {"weights": nans(saved)}, path), "not finite"),
        (lambda path, saved: torch.save(saved | {"format": 99}, path), "99 needs a newer"),
    ],
)
def test_a_bad_checkpoint_is_named_with_its_cause(tmp_path, model, spoil, cause):
    spoil(tmp_path / "bad.pt", sfdiff.checkpoint(model))
    with pytest.raises(ValueError, match=f"bad.pt: .*{cause}"):
        sfdiff.load(tmp_path / "bad.pt")


def test_a_full_disk_keeps_the_old_file(tmp_path, monkeypatch):
    def fill_up(_, file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    corpus.save({"step": 1}, tmp_path / "model.pt")
    monkeypatch.setattr(torch, "save", fill_up)
    with pytest.raises(ValueError, match="No space left"):
        corpus.save({"step": 2}, tmp_path / "model.pt")
    assert [torch.load(path) for path in tmp_path.iterdir()] == [{"step": 1}]


def test_dying_during_a_save_keeps_the_old_file(tmp_path):
    path = tmp_path / "model.pt"
    corpus.save({"step": 1}, path)
    script = (
        "import os, pathlib, sys, torch, corpus\n"
        "torch.save = lambda _, file: (file.write(b'x'), file.flush(), os.kill(os.getpid(), 9))\n"
        "corpus.save({}, pathlib.Path(sys.argv[1]))"
    )
    died = subprocess.run([sys.executable, "-c", script, path], cwd=toy.ROOT, check=False)
    assert abs(died.returncode) == 9 and torch.load(path) == {"step": 1}


def test_sfdiff_py_works_alone_beside_a_checkpoint(tmp_path):
    shutil.copy(toy.ROOT / "sfdiff.py", tmp_path)
    shutil.copy(FORMAT_1, tmp_path)
    script = "import sfdiff; print(sfdiff.load('format-1.pt').generate('Tom', seed=0)[0].text)"
    told = subprocess.check_output([sys.executable, "-E", "-c", script], cwd=tmp_path, text=True)
    assert told.startswith("Tom saw")
