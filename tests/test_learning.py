"""Both stages learn, compiled or not."""

import copy
import shutil
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
import toy

import sfdiff
import train

CPU = torch.device("cpu")
CORPUS = [
    'Lily found a red ball in the park. Lily said, "It was very big!"',
    "Tom saw the cat. The cat liked a small bird. Tom was happy.",
]


@pytest.fixture(autouse=True)
def float32(monkeypatch):
    monkeypatch.setattr(sfdiff, "precision", lambda _: torch.float32)


def learn(model, stories, steps=400):
    trainer = train.Trainer(model, CPU, 0.015)
    for step in range(steps):
        trainer.backward(toy.batch(model, stories * 16, step))
        trainer.update(step, step / steps)


def test_marks_are_spaced_as_the_text_had_them():
    torch.manual_seed(0)
    story = "'Who is it?' said the cat—and paid $3.50."
    words = [word for word in sfdiff.tokenize(story) if word not in sfdiff.RESERVED]
    model = sfdiff.SFDiff(toy.config(), {word: toy.TAGS.get(word, "filler") for word in words})
    learn(model, [story], 150)
    assert model.generate(scaffold="? cat .", temperature=0)[0].text == story


@pytest.mark.parametrize("loss", ["ce", "eps"])
def test_a_tiny_model_reproduces_a_tiny_corpus(loss):
    torch.manual_seed(0)
    model = sfdiff.SFDiff(toy.config(loss=loss), toy.TAGS)
    learn(model, CORPUS)
    told = Counter(story.text for story in model.generate(n=64, seed=0, steps=16, lag=8))
    assert {text for text, _ in told.most_common(2)} == set(CORPUS)
    assert sum(told[text] for text in CORPUS) >= 40


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_compiled_gradients_equal_eager_ones_without_recompiling(model):
    eager = train.Trainer(copy.deepcopy(model), CPU, 0)
    compiled = train.Trainer(model, CPU, 0)
    compiled.compile()
    graphs = []
    for repeats in (1, 2, 3):
        batch = toy.batch(model, [" ".join([story] * repeats) for story in toy.stories(3)])
        eager.backward(batch)
        compiled.backward(batch)
        for ours, theirs in zip(model.parameters(), eager.model.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-4, rtol=1e-3)
        graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    assert compiled.compiled and 0 < graphs[0] == graphs[-1]
    assert not any("_orig_mod" in name for name in sfdiff.checkpoint(model)["weights"])


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
@pytest.mark.parametrize("on_cuda", [False, True])
def test_compiled_sampling_equals_eager_sampling(on_cuda, monkeypatch):
    """The GPU's form, which works on a copy of the cache, runs on a CPU too, without a graph."""
    compiled = sfdiff.compiled
    monkeypatch.setattr(sfdiff, "compiled", lambda forward, _: compiled(forward, on_cuda))
    model = toy.random_model(scaffolder_layers=1, filler_layers=1)
    ask = {"scaffold": "_ _ . _ _ _ . " * 3, "steps": 2, "seed": 0, "temperature": 0}
    assert model.generate(**ask, compile=True)[0].text == model.generate(**ask)[0].text


def test_muon_makes_each_update_nearly_orthogonal():
    torch.manual_seed(0)
    matrices = [torch.zeros(shape, requires_grad=True) for shape in [(8, 32), (8, 32), (32, 8)]]
    for matrix, size in zip(matrices, (1, 1000, 1), strict=True):
        gradient = size * F.normalize(torch.randn(8, 32)) * torch.logspace(-1, 1, 8)[:, None]
        matrix.grad = gradient if len(matrix) == 8 else gradient.T.contiguous()
    train.Muon(matrices, 1.0, 0.85, torch.float32).step()
    for matrix, scale in zip(matrices, (1, 1, 2), strict=True):
        values = torch.linalg.svdvals(matrix) / scale
        assert values.min() > 0.6 and values.max() < 1.3
        assert F.cosine_similarity(matrix.flatten(), matrix.grad.flatten(), 0) < -0.5
