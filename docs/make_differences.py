"""Write the table in differences.md from the scenarios: ``python docs/make_differences.py``."""

import re
from pathlib import Path

from sb3_shapefix.repros.catalogue import SCENARIOS

PAGE = Path(__file__).with_name("differences.md")


def row(scenario) -> str:
    report = f" ([{scenario.report}]({scenario.link}))" if scenario.report else ""
    since = f". Since {scenario.since}" if scenario.since else ""
    fixed = f". Fixed in {scenario.fixed_in}" if scenario.fixed_in else ""
    return f"| `{scenario.id}` | {scenario.title}{report} | {scenario.upstream}{since}{fixed} | {scenario.ours} |"


def current_page() -> str:
    table = "\n".join(["| Id | Input | Upstream | Here |", "|---|---|---|---|", *map(row, SCENARIOS.values())])
    return re.sub(r"(?s)(?<=<!-- scenarios -->\n).*(?=<!-- /scenarios -->)", lambda _: table + "\n", PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(current_page())
