"""The benchmark's CUDA-graph path, on a CPU, under a recorder with the rules of a graph."""

import contextlib
from functools import partial

import pytest
import torch
import toy
from torch.utils._python_dispatch import TorchDispatchMode

import sfdiff
from bench import gpt, graphs, speed, stages


class Graph(TorchDispatchMode):
    """Replays the same operations on the same memory, and refuses any that involves the host."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        name = operation.overloadpacket.__name__
        assert name not in ("item", "is_nonzero", "_local_scalar_dense", "nonzero", "lift_fresh")
        call = partial(operation, *arguments, **options or {})
        self.operations.append((call, output := call()))
        return output

    @torch.inference_mode()
    def replay(self):
        for call, output in self.operations:
            old, new = (x if isinstance(x, (tuple, list)) else [x] for x in (output, call()))
            for target, value in zip(old, new, strict=True):
                if isinstance(target, torch.Tensor) and target.data_ptr() != value.data_ptr():
                    target.copy_(value)


@pytest.fixture(autouse=True)
def recorder(monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, pool: graph)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", contextlib.nullcontext)
    monkeypatch.setattr(graphs, "SENTENCES", 8)


@pytest.fixture
def learned():
    return sfdiff.load(toy.ROOT / "tests" / "format-1.pt")


def test_replayed_stages_write_what_the_filler_does(learned):
    ours, stories = graphs.RecordedSFDiff(learned, stages.generator(learned, 0), 0), set()
    for _ in range(12):
        story, passes = ours.tell()
        scaffold = [word for word in ours.scaffold[0].tolist() if word != sfdiff.PAD]
        text = "".join(sfdiff.spell([learned.vocabulary.words[i] for i in story]))
        assert [text] == stages.fill(learned, [scaffold], 0) and passes > sfdiff.STEPS
        stories.add(text)
    assert len(stories) > 1


def test_a_replayed_gpt_writes_what_it_does_eagerly():
    model, rng = gpt.GPT(32, 2, toy.TAGS), torch.Generator()
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.3)
    recording = graphs.Recording(partial(model.write, 1, rng, 1.0, 80))
    for seed in (1, 2):
        eager = torch.cat(list(model.write(1, rng.manual_seed(seed), 1.0, 80)))
        rng.manual_seed(seed)
        assert torch.equal(torch.cat(list(recording)), eager)


def test_the_table_has_a_row_for_each_model(learned, monkeypatch):
    monkeypatch.setattr(speed, "STORIES", 2)
    monkeypatch.setattr(graphs.data, "MAX_WORDS", 30)
    ours, theirs = graphs.latency(learned, {"gpt": gpt.GPT(32, 1, toy.TAGS)}, torch.Generator())
    assert (ours["Model"], theirs["Model"]) == ("SF-Diff", "gpt") and theirs["Passes"] >= 15
