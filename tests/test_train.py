"""train.py, as a user meets it."""

import json
import os
import signal
import subprocess
import sys

import pytest
import torch
import toy

import corpus
import sfdiff
import train


def before_step(monkeypatch, number, action):
    update = train.Trainer.update

    def patched(self, at, progress):
        if at == number:
            action(self)
        return update(self, at, progress)

    monkeypatch.setattr(train.Trainer, "update", patched)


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
    monkeypatch.setattr(corpus, "download", lambda size: asked.append(size) or text_file)
    train.main(["--steps", "1", "--out", str(out), "--device", "cpu"])
    assert 10e6 < asked[0] < 50e6


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_then_resume_equals_an_unbroken_run(fit, out, tmp_path, monkeypatch, capsys, name):
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN and name == "SIGHUP":
        pytest.skip("under nohup")
    flags = ["--steps", 12, "--seed", 3, "--loss", "eps", "--device", "cpu"]
    fit(*flags, "--out", tmp_path / "unbroken")
    before_step(monkeypatch, 4, lambda _: signal.raise_signal(getattr(signal, name)))
    fit(*flags)
    assert "saved at step 5; go on with --resume" in capsys.readouterr().err
    train.main(["--resume", "--out", str(out), "--device", "cpu"])
    ours, theirs = (torch.load(path / "resume.pt") for path in (out, tmp_path / "unbroken"))
    assert ours["step"] == 12
    torch.testing.assert_close(ours["weights"], theirs["weights"], atol=0, rtol=0)


def test_minutes_end_a_run_and_a_resumed_one_can_get_more(fit, out):
    fit("--minutes", 0.002)
    first = metrics(out)[-1]
    fit("--resume", "--minutes", first["seconds"] / 60 + 0.002)
    assert first["seconds"] >= 0.119 and metrics(out)[-1]["step"] > first["step"]


def test_saves_come_on_a_timer_and_a_bad_loss_is_never_saved(fit, out, monkeypatch):
    monkeypatch.setattr(train, "REPORT_SECONDS", 0)
    before_step(monkeypatch, 2, lambda t: t.model.filler.word_table.weight.grad.fill_(torch.nan))
    with pytest.raises(SystemExit, match="not finite at step 2"):
        fit("--steps", 500)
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
        (["--device", "abacus"], "cannot use device abacus"),
        (["--resume", "--batch", 4], "--batch 8, not 4"),
        (["--init", "out", "--out", "new", "--width", 32], "checkpoint's own"),
        (["--out", "other.txt/run"], "cannot write in .*Not a directory"),
        (["--out", "other.txt"], "it is a file"),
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
    "flags",
    [
        ["--steps", 0],
        ["--minutes", "nan"],
        ["--keyword-tags", "nouns"],
        ["--loss", "mse"],
        ["--width", 50],
        ["--lr", -1],
    ],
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
    assert tuned.vocabulary.is_keyword[new["saw"]]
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
    script.write_text("import train\ntrain.COMPILE_SECONDS = train.TIMED_STEPS = 0\ntrain.main()")
    flags = ["--data", text_file, "--out", out, "--preset", "tiny", "--steps", 2, "--device", "cpu"]
    fresh = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor"), "PYTHONPATH": str(toy.ROOT)}
    trained = toy.run(script, *flags, CXX=str(tmp_path / "no-compiler"), **fresh)
    assert trained.stderr.count("going on without torch.compile") == 1, trained.stderr
    assert metrics(out)[-1]["step"] == 2


def test_running_out_of_memory_names_the_flag(fit, monkeypatch):
    before_step(monkeypatch, 0, lambda _: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(SystemExit, match="out of memory; lower --batch"):
        fit("--steps", 1)


def test_size_batch_and_rate_are_flags_and_a_short_run_has_a_curve(fit, out, monkeypatch):
    sizes, backward = set(), train.Trainer.backward
    monkeypatch.setattr(
        train.Trainer, "backward", lambda t, b: sizes.add(len(b.targets)) or backward(t, b)
    )
    rates = []
    before_step(monkeypatch, 1, lambda t: rates.append(t.optimizers[0].param_groups[0]["lr"]))
    fit(
        "--steps",
        20,
        "--width",
        16,
        "--scaffolder-layers",
        1,
        "--filler-layers",
        3,
        "--batch",
        3,
        "--lr",
        0.02,
    )
    model = sfdiff.load(out)
    assert (model.config.width, len(model.scaffolder.layers), len(model.filler.layers)) == (
        16,
        1,
        3,
    )
    assert sizes == {3} and rates == [pytest.approx(0.02 / 20)] and len(metrics(out)) >= 9


def test_muon_trains_every_linear_map_and_nothing_else(model):
    (muon,) = train.Trainer(model, torch.device("cpu"), 0).optimizers[0].param_groups
    linear = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    assert set(muon["params"]) == {module.weight for module in linear}


def test_a_new_run_starts_with_like_words_near_each_other(fit, out):
    fit("--steps", 1)
    model = sfdiff.load(out)
    names = model.vocabulary.encode(toy.NAMES)
    for network in (model.scaffolder, model.filler):
        table = network.word_table.weight
        for name in names:
            assert set((table @ table[name]).topk(len(names)).indices.tolist()) == set(names)


def test_the_best_weights_are_kept_and_overfitting_is_named(fit, out, monkeypatch, capsys):
    losses, weights = iter([3, 1, 2]), []

    def validate(model, *_):
        weights.append(sfdiff.checkpoint(model)["weights"])
        return [next(losses), 0]

    monkeypatch.setattr(train, "validate", validate)
    fit("--steps", 3)
    assert capsys.readouterr().err.count("overfitting") == 1
    torch.testing.assert_close(torch.load(out / "model.pt")["weights"], weights[1], atol=0, rtol=0)
    assert torch.load(out / "resume.pt")["step"] == 3


def test_resume_mends_a_stale_model_and_names_a_misplaced_one(fit, out, model):
    fit("--steps", 2)
    right = torch.load(out / "model.pt")["weights"]
    torch.save(sfdiff.checkpoint(model), out / "model.pt")
    fit("--resume")
    torch.testing.assert_close(torch.load(out / "model.pt")["weights"], right, atol=0, rtol=0)
    (out / "model.pt").replace(out / "resume.pt")
    with pytest.raises(SystemExit, match="only a model.*--init"):
        fit("--resume")


def test_a_second_run_into_one_folder_is_refused(fit, out, monkeypatch):
    def second(_):
        with pytest.raises(SystemExit, match="in use by another run"):
            fit("--steps", 1)

    before_step(monkeypatch, 0, second)
    fit("--steps", 1)
    assert sorted(path.name for path in out.iterdir()) == ["metrics.jsonl", "model.pt", "resume.pt"]


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_during_preparation_leaves_nothing(fit, tmp_path, monkeypatch, name):
    monkeypatch.setenv("SFDIFF_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(corpus, "encode", lambda *_: signal.raise_signal(getattr(signal, name)))
    with pytest.raises(SystemExit, match="130"):
        fit("--steps", 1)
    assert not list((tmp_path / "cache").iterdir())


@pytest.mark.parametrize("script", ["train.py", "sample.py"])
def test_ctrl_c_while_importing_prints_nothing(tmp_path, script):
    (tmp_path / "torch.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)")
    stopped = toy.run(script, PYTHONPATH=str(tmp_path))
    assert stopped.returncode != 0 and stopped.stderr == ""


@pytest.mark.parametrize(("native", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_emulated_bfloat16_is_not_used(monkeypatch, native, dtype):
    def supported(including_emulation=True):
        return native or including_emulation

    monkeypatch.setattr(torch.cuda, "is_bf16_supported", supported)
    assert sfdiff.precision(torch.device("cuda")) == dtype


WATCHED_TRAIN = """
import os, torch, corpus, train
rank, seen = os.environ["RANK"], {}
def watch(owner, name):
    original = getattr(owner, name)
    def call(*arguments):
        seen[name] = arguments
        return original(*arguments)
    setattr(owner, name, call)
watch(corpus, "write_corpus"), watch(corpus, "save"), watch(train.Trainer, "backward")
train.main()
trainer, batch, *_ = seen["backward"]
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
    assert (first[0], second[0]) == (["backward", "save", "write_corpus"], ["backward"])
    torch.testing.assert_close(first[1], second[1], atol=0, rtol=0)
    assert not torch.equal(first[2], second[2]) and len(metrics(out)) == 4
