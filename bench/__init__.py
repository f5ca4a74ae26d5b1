"""SF-Diff against a GPT. Run `python -m bench --help`."""
