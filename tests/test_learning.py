"""Both stages learn, compiled or not."""

import copy
import shutil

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


@pytest.mark.parametrize(
    ("loss", "keyword_tags"), [("ce", ("noun",)), ("eps", sfdiff.CONTENT_TAGS)]
)
def test_a_tiny_model_reproduces_a_tiny_corpus(loss, keyword_tags):
    torch.manual_seed(0)
    model = sfdiff.SFDiff(toy.config(loss=loss, keyword_tags=keyword_tags), toy.TAGS)
    trainer = train.Trainer(model, CPU, compiled=False)
    for step in range(250):
        trainer.step(toy.batch(model, CORPUS * 4, step), step, step / 250)
    for story in CORPUS:
        assert model.generate(story.split()[0], seed=0, temperature=0)[0].text == story
    told = [story.text for story in model.generate(n=20, seed=0, temperature=0)]
    assert sum(text in CORPUS for text in told) >= 14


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
