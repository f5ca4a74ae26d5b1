"""On a real GPU, the results are the CPU's."""

import copy

import pytest
import torch
import toy

import sfdiff
import train
from bench import gpt

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_the_gradients_are_the_cpus(model, monkeypatch):
    monkeypatch.setattr(sfdiff, "precision", lambda _: torch.float32)
    there, batch = copy.deepcopy(model), toy.batch(model, toy.stories(8))
    train.Trainer(model, torch.device("cpu"), 0).backward(batch)
    train.Trainer(there, torch.device("cuda"), 0).backward(batch)
    for ours, theirs in zip(model.parameters(), there.parameters(), strict=True):
        torch.testing.assert_close(theirs.grad.cpu(), ours.grad, rtol=1e-3, atol=1e-4)


def test_a_run_moves_between_devices(fit, out):
    fit("--steps", 2, "--device", "cuda")
    fit("--steps", 4, "--resume", "--device", "cpu")
    fit("--steps", 6, "--resume", "--device", "cuda")
    saved = torch.load(out / "resume.pt", weights_only=True)
    assert saved["step"] == 6 and not any(weight.is_cuda for weight in saved["weights"].values())


@pytest.mark.parametrize("compile", [False, True])
def test_a_seed_tells_the_cpus_story(bundled, compile):
    there = sfdiff.load(device="cuda")
    for seed in range(3):
        ask = {"prompt": "Tom lost his hat.", "seed": seed, "compile": compile}
        with torch.compiler.set_stance("force_eager"):
            expected = bundled.generate(**ask)[0].text
        assert there.generate(**ask)[0].text == expected
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_the_gpts_graph_writes_the_cpus_words(baseline):
    expected = [word for (word,) in baseline.write([gpt.Task(length=40)], 1, 0.7)]
    writer = gpt.Writer(gpt.fused(baseline.cuda()), 40, 0.7)
    assert writer(0) != writer(1) == expected


def test_a_batch_tells_different_stories():
    told = sfdiff.load(device="cuda").generate("Tom saw", ending="It was fun.", n=8, seed=0)
    assert len({story.text for story in told}) == 8
    assert all(s.text.startswith("Tom saw") and s.text.endswith("It was fun.") for s in told)
