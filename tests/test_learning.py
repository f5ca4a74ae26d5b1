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
    monkeypatch.setattr(train, "precision", lambda _: torch.float32)


@pytest.mark.parametrize("loss", ["ce", "eps"])
def test_a_tiny_model_reproduces_a_tiny_corpus(loss):
    torch.manual_seed(0)
    model = sfdiff.SFDiff(toy.config(loss=loss), toy.TAGS)
    trainer = train.Trainer(model, CPU, compiled=False)
    for step in range(400):
        trainer.step(toy.batch(model, CORPUS * 16, step), step, step / 400)
    told = Counter(story.text for story in model.generate(n=64, seed=0, steps=16, lag=8))
    assert {text for text, _ in told.most_common(2)} == set(CORPUS)
    assert sum(told[text] for text in CORPUS) >= 40


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_compiled_gradients_equal_eager_ones_without_recompiling(model):
    eager = train.Trainer(copy.deepcopy(model), CPU, compiled=False)
    compiled = train.Trainer(model, CPU, compiled=True)
    graphs = []
    for repeats in (1, 2, 3):
        batch = toy.batch(model, [" ".join([story] * repeats) for story in toy.stories(3)])
        eager.backward(batch)
        compiled.backward(batch)
        for ours, theirs in zip(model.parameters(), eager.model.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-4, rtol=1e-3)
        graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    assert 0 < graphs[0] == graphs[-1]
    assert not any("_orig_mod" in name for name in model.checkpoint()["weights"])


def test_muon_makes_updates_nearly_orthogonal():
    torch.manual_seed(0)
    matrix = torch.zeros(8, 32, requires_grad=True)
    matrix.grad = F.normalize(torch.randn(8, 32)) * torch.logspace(-1, 1, 8)[:, None]
    train.Muon([matrix], 1.0, torch.float32).step()
    values = torch.linalg.svdvals(matrix)
    assert values.min() > 0.6 and values.max() < 1.3
    assert (matrix * matrix.grad).sum() < 0
