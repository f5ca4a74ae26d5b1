"""The docs' snippets and sampling commands run, and what the docs name exists."""

import json
import pkgutil
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import toy

import sample
import sfdiff
import train

ROOT = Path(__file__).parent.parent
PAGES = {
    path: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}
SNIPPET = r"(?s)^```python\n(.*?)^```"


def found(pattern):
    matches = [m for text in PAGES.values() for m in re.findall(pattern, text, re.MULTILINE)]
    assert matches, pattern
    return sorted(set(matches))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("docs")
    shutil.copytree(ROOT / "checkpoints", path / "checkpoints")
    return path


@pytest.fixture(autouse=True)
def away_from_own_runs(folder, monkeypatch):
    monkeypatch.chdir(folder)


@pytest.mark.parametrize("code", found(SNIPPET), ids=lambda code: code[-40:])
def test_a_snippet_runs_and_prints(code, capsys):
    exec(code, {})
    assert len(capsys.readouterr().out.split()) >= 5


def test_the_short_sampler_is_the_products_plain_one(bundled):
    (code,) = [code for code in found(SNIPPET) if "def sample(" in code]
    exec(code, names := {})
    pinned, gaps, wanted = toy.lay_out(bundled)[0]
    template = sfdiff.Template(pinned[:, :32], gaps[:, :32], wanted)
    words = torch.tensor(sorted(bundled.vocabulary.keywords))
    limits = sfdiff.Limits(words, torch.zeros(1, len(words)), 0 * template.pinned, None)
    ((_, how),) = sfdiff.read_options(bundled.vocabulary, "", {"plain": True, "lag": 0})
    with torch.no_grad():
        rng = torch.Generator().manual_seed(5)
        *_, draft = sfdiff.denoise(bundled.scaffolder, template, limits, how, rng)
    assert names["sample"](bundled, seed=5).tolist() == draft.guess[0, 1:].tolist()


@pytest.mark.parametrize("flags", found(r"python sample\.py( -[^`\n]*)"))
def test_a_sampling_command_obeys_its_flags(flags, capsys):
    arguments = shlex.split(flags, comments=True)
    sample.main([*arguments, "--json"])
    asked, lines = sample.parse(arguments), capsys.readouterr().out.splitlines()
    assert len(lines) == asked.n
    for story in map(json.loads, lines):
        assert story["text"].startswith(asked.prompt) and story["text"].endswith(asked.ending or "")
        assert set((asked.keywords or "").split()) <= set(story["scaffold"])
        assert len(story["text"]) > len(asked.prompt) + 10


def test_the_readme_shows_what_its_commands_print(capsys):
    readme = PAGES[ROOT / "README.md"]
    commands = re.findall(r"python sample\.py( -[^`\n]*)", readme)
    for flags in commands:
        sample.main([*shlex.split(flags), "--device", "cpu"])
    for code in re.findall(SNIPPET, readme, re.MULTILINE):
        exec(code, {})
    stories = list(filter(None, capsys.readouterr().out.splitlines()))
    assert len(stories) > len(commands)
    for story in stories:
        assert story in readme.replace("\n> ", " ")


def test_the_training_commands_are_accepted():
    for flags in found(r"python train\.py( -[^`\n]*)"):
        args = train.parse(shlex.split(flags, comments=True))
        args.data, args.init = args.data or ["stories.txt"], args.init and "bundled"
        settings = train.settle(args, {}, torch.device("cpu"))
        assert (settings.minutes is None) != (settings.steps is None)


def test_the_named_functions_exist():
    for name in found(r"`((?:sfdiff|data|corpus|train)\.(?!py`|txt`)[\w.]+)`"):
        pkgutil.resolve_name(name)  # raises AttributeError


def test_the_usage_page_has_every_flag():
    for command in (sample, train):
        for name in vars(command.parse([])):
            assert re.search(f"`--?{name.replace('_', '-')}[ `]", PAGES[ROOT / "docs/usage.md"])


def test_the_links_lead_somewhere():
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / file).resolve() if file else page
            assert target.exists(), (page, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", h).replace(" ", "-").lower() for h in headings]
                assert anchor in slugs, (page, anchor)
