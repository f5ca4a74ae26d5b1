"""Draw a run's loss curve: python -m bench.curve out"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a folder with metrics.jsonl; it gets loss.png")
    run = parser.parse_args().run
    if not (run / "metrics.jsonl").is_file():
        parser.exit(2, f"error: {run} has no metrics.jsonl\n")
    rows = list(map(json.loads, (run / "metrics.jsonl").read_text(encoding="utf-8").splitlines()))
    figure, steps = Figure(figsize=(8, 3), layout="constrained"), [row["step"] for row in rows]
    for axes, name in zip(figure.subplots(1, 2), ["scaffolder", "filler"], strict=True):
        axes.plot(steps, [row[name] for row in rows], ".-", label="training")
        axes.plot(steps, [row[f"valid_{name}"] for row in rows], ".-", label="validation")
        axes.set(title=name, xlabel="step", ylabel="loss")
        axes.legend()
    figure.savefig(run / "loss.png", dpi=90)
    print(run / "loss.png")


if __name__ == "__main__":
    main()
