"""The docs' snippets and sampling commands run, and what the docs name exists."""

import pkgutil
import re
import shlex
import shutil
from pathlib import Path

import pytest

import sample
import train

ROOT = Path(__file__).parent.parent
PAGES = {
    path: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}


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


@pytest.mark.parametrize("code", found(r"(?s)^```python\n(.*?)^```"), ids=lambda code: code[-40:])
def test_a_snippet_runs_and_prints(code, capsys):
    exec(code, {})
    assert capsys.readouterr().out.strip()


@pytest.mark.parametrize("flags", found(r"python sample\.py( -[^`\n]*)"))
def test_a_sampling_command_tells_a_story(flags, capsys):
    arguments = shlex.split(flags, comments=True)
    sample.main(arguments)
    told = capsys.readouterr().out
    assert len(told.split()) >= 5 and sample.parse(arguments).prompt in told


def test_the_training_commands_parse():
    for flags in found(r"python train\.py( -[^`\n]*)"):
        args = train.parse(shlex.split(flags, comments=True))
        assert args != train.parse([])


def test_the_named_functions_exist():
    for name in found(r"`((?:sfdiff|data)\.(?!py`)[\w.]+)`"):
        assert pkgutil.resolve_name(name) is not None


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
