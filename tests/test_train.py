"""train.py, as a user meets it."""

import json
import os
import signal
import subprocess
import sys

import pytest
import torch
import toy

import data
import sfdiff
import train


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def fit(text_file, out):
    """Runs train.py in this process. Later flags override earlier ones."""

    def fit(*flags):
        train.main(list(map(str, ["--data", text_file, "--out", out, "--preset", "tiny", *flags])))

    handlers = {name: signal.getsignal(name) for name in (signal.SIGINT, signal.SIGTERM)}
    yield fit
    for name, handler in handlers.items():
        signal.signal(name, handler)


def before_step(monkeypatch, number, action):
    step = train.Trainer.step

    def patched(self, batch, at, progress):
        if at == number:
            action(self)
        return step(self, batch, at, progress)

    monkeypatch.setattr(train.Trainer, "step", patched)


def metrics(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def test_train_then_sample_uses_that_run(text_file, tmp_path, out):
    trained = toy.run("train.py", "--data", text_file, "--steps", 1, cwd=tmp_path)
    assert trained.returncode == 0 and trained.stdout == "", trained.stderr
    assert (
        "preset" in trained.stderr and "float" in trained.stderr and "validation" in trained.stderr
    )
    assert {"scaffolder", "filler", "valid_scaffolder", "valid_filler"} < set(metrics(out)[0])
    told = toy.run("sample.py", "--prompt", "a=b", "--json", cwd=tmp_path)
    assert "using your own run" in told.stderr
    assert json.loads(told.stdout)["text"].startswith("a=b")
    assert set(json.loads(told.stdout)["scaffold"]) <= {*toy.TAGS, *'.!?"'}


def test_with_no_data_flag_a_cpu_downloads_a_part(text_file, out, fit, monkeypatch):
    asked = []
    monkeypatch.setattr(data, "download", lambda size: asked.append(size) or text_file)
    train.main(["--steps", "1", "--out", str(out), "--device", "cpu"])
    assert 10e6 < asked[0] < 50e6


def test_ctrl_c_then_resume_equals_an_unbroken_run(fit, out, tmp_path, monkeypatch, capsys):
    flags = ["--steps", 12, "--seed", 3, "--loss", "eps", "--device", "cpu"]
    fit(*flags, "--out", tmp_path / "unbroken")
    before_step(monkeypatch, 4, lambda _: signal.raise_signal(signal.SIGINT))
    fit(*flags)
    assert "saved at step 5; go on with --resume" in capsys.readouterr().err
    train.main(["--resume", "--out", str(out), "--device", "cpu"])
    ours, theirs = (torch.load(path / "resume.pt") for path in (out, tmp_path / "unbroken"))
    assert ours["step"] == 12
    torch.testing.assert_close(ours["weights"], theirs["weights"], atol=0, rtol=0)


def test_minutes_end_a_run_and_a_resumed_one_can_get_more(fit, out):
    fit("--minutes", 0.002)
    fit("--resume", "--minutes", metrics(out)[0]["seconds"] / 60 + 0.002)
    first, second = metrics(out)
    assert first["seconds"] >= 0.119 and second["step"] > first["step"]


def test_saves_come_on_a_timer_and_a_bad_loss_is_never_saved(fit, out, monkeypatch):
    monkeypatch.setattr(train, "REPORT_SECONDS", 0)
    before_step(monkeypatch, 2, lambda t: t.model.filler.word_table.weight.data.fill_(torch.nan))
    with pytest.raises(SystemExit, match="not finite at step 2"):
        fit("--steps", 5)
    assert [row["step"] for row in metrics(out)] == [1, 2]
    assert all(p.isfinite().all() for p in sfdiff.load(out).parameters())


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--steps", 1], "holds an earlier run"),
        (["--resume", "--seed", 1], "--seed 0, not 1"),
        (["--resume", "--loss", "eps"], "--loss ce, not eps"),
        (["--resume", "--preset", "cpu"], "--preset tiny, not cpu"),
        (["--resume", "--keyword-tags", "Verb;noun"], "--keyword-tags"),
        (["--resume", "--data", "other.txt"], "other data"),
        (["--resume", "--out", "nowhere"], "no such checkpoint"),
        (["--init", "out", "--out", "new", "--loss", "eps"], "checkpoint's own"),
        (["--device", "abacus"], "cannot use --device abacus"),
    ],
)
def test_refusals_leave_the_run_alone(fit, out, tmp_path, monkeypatch, flags, reason):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.txt").write_text("\n\n".join(toy.stories(60, seed=1)))
    fit("--steps", 1)
    before = {path: path.read_bytes() for path in out.iterdir()}
    with pytest.raises(SystemExit, match=reason):
        fit(*flags)
    assert {path: path.read_bytes() for path in out.iterdir()} == before


@pytest.mark.parametrize(
    "flags", [["--steps", 0], ["--minutes", "nan"], ["--keyword-tags", "nouns"], ["--loss", "mse"]]
)
def test_bad_flags_get_one_line(fit, flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        fit(*flags)
    assert capsys.readouterr().err.count("\n") == 1


def test_init_starts_from_the_checkpoint_and_reports_coverage(fit, out, bundled, text_file, capsys):
    text_file.write_text(text_file.read_text().replace("dog", "quokka"))
    fit("--init", "bundled", "--steps", 1)
    assert "the vocabulary covers 9" in capsys.readouterr().err
    torch.testing.assert_close(
        sfdiff.load(out).state_dict(), bundled.state_dict(), atol=0.02, rtol=0
    )


def test_init_under_another_split_keeps_each_words_weights(fit, out, bundled):
    fit("--init", "bundled", "--keyword-tags", "noun,verb", "--steps", 1)
    tuned = sfdiff.load(out)
    old, new = bundled.vocabulary.encode(tuned.vocabulary.words), tuned.vocabulary.ids
    assert tuned.vocabulary.is_keyword[new["saw"]] and old[new["saw"]] != new["saw"]
    for name in (
        "scaffolder.directions",
        "scaffolder.word_table.weight",
        "filler.word_table.weight",
    ):
        before, after = bundled.get_parameter(name), tuned.get_parameter(name)
        torch.testing.assert_close(after, before[old], atol=0.02, rtol=0)
    assert tuned.scaffolder.log_prior[new["saw"]] > tuned.scaffolder.log_prior[new["ran"]]


def test_without_a_compiler_the_run_goes_on(text_file, out, tmp_path):
    script = tmp_path / "short.py"
    script.write_text("import train\ntrain.COMPILE_SECONDS = 0\ntrain.main()")
    flags = ["--data", text_file, "--out", out, "--preset", "tiny", "--steps", 2, "--device", "cpu"]
    fresh = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor"), "PYTHONPATH": str(toy.ROOT)}
    trained = toy.run(script, *flags, CXX=str(tmp_path / "no-compiler"), **fresh)
    assert trained.stderr.count("going on without torch.compile") == 1, trained.stderr
    assert metrics(out)[-1]["step"] == 2


def test_running_out_of_memory_names_the_flag(fit, monkeypatch):
    def exhaust(_):
        raise torch.OutOfMemoryError

    before_step(monkeypatch, 0, exhaust)
    with pytest.raises(SystemExit, match="smaller --preset"):
        fit("--steps", 1)


@pytest.mark.parametrize(("native", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_emulated_bfloat16_is_not_used(monkeypatch, native, dtype):
    def supported(including_emulation=True):
        return native or including_emulation

    monkeypatch.setattr(torch.cuda, "is_bf16_supported", supported)
    assert train.precision(torch.device("cuda")) == dtype


WATCHED_TRAIN = """
import os, torch, data, train
rank, seen = os.environ["RANK"], {}
def watch(owner, name):
    original = getattr(owner, name)
    def call(*arguments):
        seen[name] = arguments
        return original(*arguments)
    setattr(owner, name, call)
watch(data, "write_corpus"), watch(train, "save"), watch(train.Trainer, "step")
train.main()
trainer, batch, *_ = seen["step"]
torch.save([sorted(seen), trainer.model.state_dict(), batch.inputs.word], f"rank{rank}.pt")
"""


def test_two_processes_keep_equal_weights_and_one_prepares_and_saves(text_file, tmp_path, out):
    (tmp_path / "watched.py").write_text(WATCHED_TRAIN)
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d"
    local = "--rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    flags = f"{torchrun} {local} watched.py --preset tiny --steps 4 --device cpu --data".split()
    environment = os.environ | {
        "PYTHONPATH": str(toy.ROOT),
        "SFDIFF_CACHE": str(tmp_path / "cache"),
    }
    subprocess.run(
        [sys.executable, *flags, text_file], cwd=tmp_path, env=environment, check=True, timeout=600
    )
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1))
    assert (first[0], second[0]) == (["save", "step", "write_corpus"], ["step"])
    torch.testing.assert_close(first[1], second[1], atol=0, rtol=0)
    assert not torch.equal(first[2], second[2]) and len(metrics(out)) == 1
