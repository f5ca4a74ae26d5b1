"""The benchmark's baseline and measures are right, and the docs show its results."""

import os
from unittest.mock import Mock

import pytest
import torch
import toy

import corpus
import sfdiff
import train
from bench import experiments, gpt, quality, report, typed
from bench.__main__ import apart, main
from sfdiff import BEGIN, END, PAD, UNK


def test_the_gpts_cached_words_are_those_of_its_causal_pass(baseline):
    words = [word for (word,) in baseline.write([gpt.Task(length=70)], 0, temperature=0)]
    fed, positions = torch.tensor([[BEGIN, *words[:-1]]]), torch.arange(70)
    logits = baseline.logits(fed, positions, positions <= positions[:, None], None)[0]
    logits[:, [PAD, UNK, BEGIN, END]] = -torch.inf
    assert logits.argmax(-1).tolist() == words


def test_a_gpts_fixed_shapes_change_no_word(baseline, monkeypatch):
    tasks = [gpt.Task(length=40)] * 2
    monkeypatch.setattr(sfdiff, "compiled", lambda forward, on_cuda: forward)
    assert list(baseline.write(tasks, 0, 1.0, compile=True)) == list(baseline.write(tasks, 0, 1.0))


def test_a_fused_step_writes_the_same_without_matrix_products(baseline, monkeypatch):
    tasks, writer = [gpt.Task(length=40)], gpt.Writer(gpt.fused(baseline), 40, 0.7)
    expected = [[word for (word,) in baseline.write(tasks, seed, 0.7)] for seed in range(2)]
    monkeypatch.delattr(torch.nn.functional, "linear")
    monkeypatch.delattr(torch.nn.functional, "scaled_dot_product_attention")
    monkeypatch.setattr(torch, "compile", lambda step, **_: step)
    assert [writer(0), writer(1)] == expected


def test_the_gpt_favours_rare_words_as_the_filler_does(baseline):
    def uses():
        (story,) = zip(*baseline.write([gpt.Task(length=40)], 0, 9.0), strict=True)
        return story.count(baseline.vocabulary.ids["cake"])

    before = uses()
    baseline.frequency[baseline.vocabulary.ids["cake"]] = 1e-38
    assert before < uses() < 10  # a use ends most of the favour


def test_the_gpt_is_given_prompts_and_keywords(baseline):
    tasks = [gpt.Task("Zorb saw"), gpt.Task(keywords={90: "quokka"})]
    prompted, steered = baseline.tell(tasks, 1.0)
    assert prompted.startswith("Zorb saw") and "quokka" in steered


def test_the_gpt_gets_stand_ins_too(baseline):
    task = gpt.Task("Zorb saw", length=200)
    assert task.forced(baseline.vocabulary)[1] == baseline.vocabulary.ids["Lily"]
    (story,) = baseline.tell([task], 9.0)
    assert story.count("Zorb") > 1 and "Lily" not in story


def test_an_interrupted_gpt_ends_as_an_unbroken_one(text_file, tmp_path, monkeypatch):
    def fit(name):
        gpt.fit("tiny-gpt", source, toy.TAGS, 20, 4, tmp_path / name, torch.device("cpu"))
        return torch.load(tmp_path / name, weights_only=True)

    def interrupt(message):
        if "step 10:" in message:
            raise KeyboardInterrupt

    source = corpus.Source([text_file])
    monkeypatch.setattr(train.Trainer, "compile", lambda _: None)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(corpus, "log", interrupt)
        fit("broken.pt")
    assert torch.load(tmp_path / "broken.resume", weights_only=True)["clock"][0] == 8
    resumed, unbroken = fit("broken.pt"), fit("unbroken.pt")
    assert resumed["step"] == unbroken["step"] == 20
    torch.testing.assert_close(resumed["weights"], unbroken["weights"], rtol=0, atol=0)


def test_training_has_a_process_of_its_own():
    assert apart(os.getpid) != os.getpid()


def test_gpts_are_trained_only_for_a_table_that_has_them(text_file, tmp_path, monkeypatch):
    recorded = {}
    monkeypatch.setattr(report, "record", recorded.__setitem__)
    monkeypatch.setattr("bench.__main__.apart", Mock(side_effect=RuntimeError("training")))

    def only(*tables):
        paths = ["--data", text_file, "--valid", text_file, "--runs", tmp_path / "runs"]
        monkeypatch.setattr("sys.argv", ["bench", *map(str, paths), "--only", *tables])
        main()

    only("hardware", "style")
    assert len(recorded) == 2
    with pytest.raises(ValueError, match="no table latensy"):
        only("quality", "latensy")
    with pytest.raises(RuntimeError, match="training"):
        only("quality")


def test_a_table_with_one_gpt_asks_for_no_other(model, baseline):
    load = Mock(return_value=baseline)
    real = ["Tom had a dog. The dog ran. Tom saw the dog."]
    rows = experiments.Bench(model, load, real, torch.device("cpu")).endings()
    assert len(rows) == 3 and {call.args for call in load.call_args_list} == {("gpt",)}


def test_a_pronoun_counts_only_just_after_the_prompt():
    endings = [" She ran.", " They ran.", " He ran.", " She ran.", " Her dog ran. He sat."]
    stories = [prompt + ending for prompt, ending in zip(typed.PROMPTS, endings, strict=False)]
    assert stories[0].startswith("Lily")
    assert typed.right_pronouns(stories + typed.PROMPTS[5:]) == 0.5


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        (" She ran. Lily sat, and he fell.", True),
        (" She ran. The hen sat.", False),
        (" She saw Tom. He ran.", False),
        (" Her daddy came. He ran.", False),
    ],
)
def test_a_pronoun_drifts_if_it_has_nobody_to_mean(more, expected):
    assert typed.drifts(typed.PROMPTS[0] + more, typed.PROMPTS[0], toy.TAGS) == expected


def test_an_echo_is_a_name_or_noun_twice_in_a_clause():
    assert quality.has_echo("It ran. Tom saw Tom.", toy.TAGS)
    assert not quality.has_echo('Tom said, "Tom!" Tom saw a red dog and a red cat.', toy.TAGS)


def test_the_largest_gpt_has_sfdiffs_size(bundled):
    theirs = gpt.GPT(*gpt.SHAPES["gpt"], bundled.vocabulary.tags)
    sizes = [sum(p.numel() for p in model.parameters()) for model in (theirs, bundled)]
    assert sizes[0] == pytest.approx(sizes[1], rel=0.03)


def test_diversity_and_recall():
    assert quality.across(["A dog, a dog.", "A cat saw it."]) == 0.833
    assert quality.recurring(["Tom saw a dog."], ["Tom's cat saw dogs."], toy.TAGS) == 0.5
    assert quality.sentences_of('Mr. Ben said, "Go!" It ran.') == ['Mr. Ben said, "Go!"', "It ran."]


@pytest.mark.parametrize(
    ("added", "defect"),
    [
        ("", None),
        (" A dog." * 5, "Takeover"),
        (" It was a cat." * 2, "Repeat"),
        (" It was." * 2, None),
        (' Go!"', "Unpaired"),
        (" and It", "Capital"),
        (" it", "Capital"),
    ],
)
def test_each_defect_is_seen(added, defect):
    story = "The dog was in" + " the a" * 20 + ' box, "It was."' + added
    found = quality.defects([story], [""], toy.TAGS)
    wrong = {
        name for name in ("Takeover", "Repeat", "Unpaired", "Capital") if found[name] != "0.0%"
    }
    assert wrong == {defect} - {None}


def test_rambling_is_counted():
    stories = ["We learn. The end.", "The End. Morals learned. The moral: learn."]
    assert list(quality.rambling(stories).values()) == [1, 1, 6]


def test_the_control_plans_by_the_next_keyword_head_alone(model):
    def forecast(_, arguments, output):
        word = {5: END}.get(int(arguments[4][0]) - 9, model.vocabulary.ids["cake"])
        return output[0], 1000 * model.scaffolder.word_table.weight[word].expand(1, 1, -1)

    model.scaffolder.register_forward_hook(forecast)
    assert experiments.left_to_right(model, "Tom", 0, 1.0).lower().count("cake") == 13


def test_the_docs_tables_are_those_of_the_results_file():
    page = (report.DOCS / "results.md").read_text(encoding="utf-8")
    assert "<!-- quality -->" in page and report.render(page, report.read()) == page
