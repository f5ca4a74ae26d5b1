"""sample.py, as a user meets it."""

import json
import sys

import pytest
import toy

import sample


@pytest.fixture(autouse=True)
def fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NO_COLOR", raising=False)


def test_a_pipe_gets_the_plain_story_and_nothing_else(bundled):
    told = toy.run("sample.py", "--prompt", "Once upon a time", "--seed", 1, "--device", "cpu")
    assert told.stdout == bundled.generate("Once upon a time", seed=1)[0].text + "\n"
    assert told.stderr == ""


def test_json(capsys):
    sample.main(["--json", "-n", "3", "--prompt", "猫\n", "--temperature", "0"])
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [list(row) for row in rows] == [["text", "scaffold", "passes", "ms"]] * 3
    assert all(row["text"].startswith("猫\n") and row["passes"] > 0 < row["ms"] for row in rows)


def test_trace_goes_from_unsure_keywords_to_the_story(capsys):
    sample.main(["--trace", "--seed", "0"])
    story, trace = capsys.readouterr()
    first, *_, last = trace.splitlines()
    assert first.startswith("scaffolder:") and "(" in first
    assert last.replace(" ", "") == "filler:" + story.strip().replace(" ", "")


def test_a_terminal_gets_highlights_but_not_the_prompts_control_codes(capsys, monkeypatch):
    for stream in (sys.stdout, sys.stderr):
        monkeypatch.setattr(stream, "isatty", lambda: True)
    sample.main(["--prompt", "\x1b[2J", "--keywords", "dog \x07", "--trace"])
    story, trace = capsys.readouterr()
    assert story.startswith("\\x1b[2J") and "\x1b[1;36m dog\x1b[0m" in story
    assert "\x07" not in story + trace


def test_a_terminal_that_is_not_utf8():
    told = toy.run("sample.py", "--prompt", "猫", PYTHONIOENCODING="ascii")
    assert told.returncode == 0 and told.stdout.startswith("\\u732b")


@pytest.mark.parametrize("flags", [["-n", "1000"], ["-n", "x"], ["--checkpoint", "gone"]])
def test_a_refusal_is_one_line(flags):
    told = toy.run("sample.py", *flags)
    assert told.returncode != 0 and told.stdout == ""
    assert told.stderr.startswith("error: ") and told.stderr.count("\n") == 1
