"""sample.py, as a user meets it."""

import json
import re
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


def test_trace_fits_the_terminal_and_goes_from_unsure_keywords_to_the_story(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    sample.main(["--trace", "--seed", "0"])
    story, trace = capsys.readouterr()
    assert max(map(len, trace.splitlines())) <= 60
    _, first, second, *_, last = re.split(r"(?m)^\w+: pass \d+\n", trace)
    assert first.startswith("  block 1  r=1.0 | ") and "(" in first
    assert re.findall(r"block (\d) +r=(\S+)", second) == [("1", "1.6"), ("2", "1.0")]
    assert "".join(last.lower().split()) == "".join(story.lower().split())


def test_flags_are_the_arguments_of_generate(capsys, bundled):
    given = {"ending": "It was dry.", "guidance": 0.5, "noise": 0.7, "buffer": 2, "seed": 1}
    flags = [f"--{name}={value}" for name, value in given.items()]
    sample.main(["--checkpoint", "bundled", "--device", "cpu", "--plain", *flags])
    assert capsys.readouterr().out == bundled.generate(plain=True, **given)[0].text + "\n"


def test_a_terminal_gets_highlights_but_not_the_prompts_control_codes(capsys, monkeypatch):
    for stream in (sys.stdout, sys.stderr):
        monkeypatch.setattr(stream, "isatty", lambda: True)
    sample.main(["--prompt", "\x1b[2J", "--keywords", "dog \x07", "--trace"])
    story, trace = capsys.readouterr()
    assert story.startswith("\\x1b[2J") and re.search("(?i)\x1b\\[1;36m ?dog\x1b\\[0m", story)
    assert "\x07" not in story + trace


def test_a_terminal_that_is_not_utf8():
    told = toy.run("sample.py", "--prompt", "猫", PYTHONIOENCODING="ascii")
    assert told.returncode == 0 and told.stdout.startswith("\\u732b")


@pytest.mark.parametrize("flags", [["-n", "1000"], ["-n", "x"], ["--checkpoint", "gone"]])
def test_a_refusal_is_one_line(flags):
    told = toy.run("sample.py", *flags)
    assert told.returncode != 0 and told.stdout == ""
    assert told.stderr.startswith("error: ") and told.stderr.count("\n") == 1
