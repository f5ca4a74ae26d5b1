"""Training, resuming and sampling on a pretend second device, which mixes with no other.

"cpu:1" is a legal name that no real tensor reports. Whatever is made on it has its storage marked.
"""

import contextlib

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import sfdiff

OTHER, CPU = torch.device("cpu", 1), torch.device("cpu")
Generator = torch.Generator


def tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def is_there(tensor):
    return getattr(tensor.untyped_storage(), "is_there", False)


def mark(value, there=True):
    for tensor in tensors(value):
        tensor.untyped_storage().is_there = there
    return value


class Remembering(Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.asked = torch.device(device)

    @property
    def device(self):
        return self.asked


class Placing(TorchFunctionMode):
    waits = 0  # times that the host has read a value from the device

    def __torch_function__(self, function, _, arguments=(), keywords=None):
        keywords, name = keywords or {}, getattr(function, "__name__", "")
        if function == torch.Tensor.device.__get__:
            return OTHER if is_there(arguments[0]) else CPU
        if name in ("tolist", "item", "__bool__", "__int__", "nonzero"):
            self.waits += is_there(arguments[0])
        named = [
            a for a in (*arguments, keywords.get("device")) if isinstance(a, torch.device | str)
        ]
        target = {"cpu": CPU}.get(name) or next(
            (torch.device(a) for a in named if "cpu" in str(a)), None
        )
        if generator := keywords.get("generator"):
            assert (generator.device == OTHER) == (target == OTHER), "a generator of another device"
        result = function(*arguments, **keywords)
        if target is None:
            return result
        if name in ("to", "cpu"):
            result = arguments[0] if result.dtype == arguments[0].dtype else result
            if is_there(arguments[0]) == (target == OTHER):
                return result
            result = result.clone()
        return mark(result, target == OTHER)


class Mixing(TorchDispatchMode):
    """As on CUDA, scalars, copies and indices may come from the host."""

    def __torch_dispatch__(self, operation, _, arguments=(), keywords=None):
        name, given = operation.overloadpacket.__name__, tensors([arguments, keywords])
        if name in ("index", "index_put_", "index_put", "_index_put_impl_"):
            assert is_there(given[0]) or not any(map(is_there, tensors(arguments[1]))), name
            given = tensors([arguments[0], arguments[2:]])
        sides = {is_there(tensor) for tensor in given if tensor.ndim or is_there(tensor)}
        assert len(sides) < 2 or name == "copy_", f"{name} mixes devices"
        result = operation(*arguments, **keywords or {})
        return mark(result) if True in sides and name != "copy_" else result


@contextlib.contextmanager
def pretending(monkeypatch):
    monkeypatch.setattr(torch, "Generator", Remembering)
    with Placing() as placing, Mixing():
        yield placing


def test_the_pretence_catches_a_stray_tensor(monkeypatch):
    with pretending(monkeypatch), pytest.raises(AssertionError, match="mixes"):
        torch.ones(2, device=OTHER).sin() + torch.ones(2)


def test_train_resume_and_sample(fit, out, monkeypatch):
    saved, save = [], torch.save
    monkeypatch.setattr(
        torch, "save", lambda *a: saved.extend(map(is_there, tensors(a))) or save(*a)
    )
    with pretending(monkeypatch):
        fit("--steps", 1, "--width", 16, "--device", "cpu:1")
        fit("--steps", 2, "--resume", "--device", "cpu:1")
        model = sfdiff.load(out, "cpu:1")
        assert all(map(is_there, model.state_dict().values()))
        for given in ({"keywords": "dog", "ending": "A cat."}, {"pattern": "a _noun"}, {}):
            stories = model.generate("Tom saw", **given, n=2, steps=2, watch=lambda *_: None)
            assert all(story.text.startswith("Tom saw") for story in stories)
    assert saved and not any(saved)


def test_a_batch_seldom_makes_the_host_wait_and_tells_the_same_stories(model, monkeypatch):
    monkeypatch.setattr(sfdiff, "precision", lambda _: torch.float32)
    ask = {"scaffold": "_ _ _ . _ . " * 4, "n": 2, "seed": 0, "temperature": 0}
    here = model.generate(**ask)
    with pretending(monkeypatch) as placing:
        there = model.to(OTHER).generate(**ask)
    assert [story.text for story in there] == [story.text for story in here]
    assert 0 < placing.waits < there[0].passes / 2
