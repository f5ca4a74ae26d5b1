"""The benchmark's baseline and measures are right, and the docs show its results."""

import pytest
import torch
import toy

from bench import experiments, gpt, quality, report, stages
from sfdiff import BEGIN, Cache, Request


def test_the_gpts_cache_equals_its_causal_pass():
    torch.manual_seed(0)
    model = gpt.GPT(32, 2, toy.TAGS)
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.3)
    words, caches = torch.randint(BEGIN, 30, (2, 80)), [Cache(), Cache()]
    with torch.no_grad():
        stepped = torch.cat([model.logits(word[:, None], caches) for word in words.T], 1)
        torch.testing.assert_close(stepped, model.logits(words), atol=1e-4, rtol=0)
    assert len(list(model.write(1, torch.Generator(), 1.0, length=70))) == 70


def test_the_gpts_have_the_sizes_of_sfdiff_and_its_filler(bundled):
    for name, ours in [("gpt", bundled), ("small-gpt", bundled.filler)]:
        theirs = gpt.GPT(*gpt.SHAPES[name], bundled.vocabulary.tags)
        sizes = [sum(p.numel() for p in model.parameters()) for model in (theirs, ours)]
        assert sizes[0] == pytest.approx(sizes[1], rel=0.06)


def test_diversity_and_copying():
    assert quality.diversity(["A dog, a dog.", "A cat saw it."]) == {
        "Within": 0.75,
        "Across": 0.833,
    }
    assert quality.copied(["a b c d e f g h i"], ["x A, b c d e f g h."]) == 0.5


def test_corruption_and_shuffling_touch_only_words(model):
    scaffolds = stages.real_scaffolds(model, toy.stories(20))
    assert experiments.corrupt(model, scaffolds, 0) == scaffolds
    shuffled = [experiments.shuffle(model, scaffold) for scaffold in scaffolds]
    assert list(map(sorted, shuffled)) == list(map(sorted, scaffolds))
    for changed in (shuffled, experiments.corrupt(model, scaffolds, 1)):
        pairs = [
            (a, b) for a, b in zip(sum(scaffolds, []), sum(changed, []), strict=True) if a != b
        ]
        assert len(pairs) > 50 and min(map(min, pairs)) >= model.vocabulary.first_keyword


def test_the_stages_apart_plan_what_generate_does(model):
    request = Request(model, "", [], "")
    (scaffold,), _ = stages.plan(model, request, 1, seed=5)
    assert len(scaffold) - 2 == len(model.generate(seed=5)[0].scaffold)


def test_the_docs_tables_are_those_of_the_results_file():
    page = (report.DOCS / "results.md").read_text(encoding="utf-8")
    assert "<!-- quality -->" in page and report.render(page, report.read()) == page
