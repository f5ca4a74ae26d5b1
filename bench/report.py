"""The results file, and the tables in docs/results.md that are made from it."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

Table = list[dict[str, Any]]

DOCS = Path(__file__).parent.parent / "docs"
RESULTS = Path(__file__).with_name("results.json")


def read() -> dict[str, Table]:
    return json.loads(RESULTS.read_text(encoding="utf-8")) if RESULTS.exists() else {}


def markdown(table: Table) -> str:
    lines = [list(table[0]), ["---"] * len(table[0]), *(list(row.values()) for row in table)]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def render(page: str, results: dict[str, Table]) -> str:
    """Put each table between its marks, <!-- name --> and <!-- end -->."""
    timing = results.get("schedule-speed", [])
    if timing and "schedules" in results:  # measured apart, shown together
        both = [a | b for a, b in zip(results["schedules"], timing, strict=True)]
        results = results | {"schedules": both}
    return re.sub(
        r"<!-- ([\w-]+) -->\n.*?<!-- end -->",
        lambda mark: f"<!-- {mark[1]} -->\n{markdown(results[mark[1]])}<!-- end -->",
        page,
        flags=re.DOTALL,
    )


def record(name: str, table: Table) -> None:
    """Replace one table, and leave the others as they are."""
    print(f"\n{name}\n{markdown(table)}", flush=True)
    results = json.dumps(read() | {name: table}, indent=1, ensure_ascii=False)
    RESULTS.write_text(results + "\n", encoding="utf-8")


def update_docs() -> None:
    page = DOCS / "results.md"
    page.write_text(render(page.read_text(encoding="utf-8"), read()), encoding="utf-8")
