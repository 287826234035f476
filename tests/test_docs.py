"""The README, the docs and the examples say what the package does."""

import doctest
import importlib
import re
import runpy
import statistics
from pathlib import Path

import pytest

import sb3_shapefix
from sb3_shapefix.deploy.export import missing_for_onnx

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def snippets(page):
    return re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text())


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=lambda page: page.name)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for snippet in snippets(page):
        exec(compile(snippet, page.name, "exec"), namespace)
    assert any("sb3_shapefix" in str(getattr(value, "__module__", "")) for value in namespace.values())


@pytest.mark.parametrize("page", [*PAGES, ROOT / "patches/README.md"], ids=lambda page: page.name)
def test_links_between_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda script: script.name)
def test_examples_learn(script, capsys):
    if "onnxruntime" in script.read_text() and missing_for_onnx():
        pytest.skip("needs the export extra")
    runpy.run_path(str(script), run_name="__main__")  # each ends by asserting what it has learnt
    assert capsys.readouterr().out


def test_the_differences_are_those_of_the_scenarios():
    generator = runpy.run_path(str(ROOT / "docs/make_differences.py"))
    assert generator["PAGE"].read_text() == generator["current_page"](), "run docs/make_differences.py"


PACKAGE = Path(sb3_shapefix.__file__).parent
WITH_EXAMPLES = [
    file.relative_to(PACKAGE.parent) for file in sorted(PACKAGE.rglob("*.py")) if ">>> " in file.read_text()
]


@pytest.mark.parametrize("file", WITH_EXAMPLES, ids=str)
def test_docstring_examples(file):
    result = doctest.testmod(importlib.import_module(".".join(file.with_suffix("").parts)))
    assert result.attempted and not result.failed


def table(page, marker):
    text = (ROOT / page).read_text().split(f"<!-- {marker} -->")[1].split(f"<!-- /{marker} -->")[0]
    return [[cell.strip() for cell in line[1:-1].split("|")] for line in text.splitlines() if line.startswith("|")][2:]


def test_the_readmes_figures_are_those_of_the_grid():
    assert table("README.md", "speed summary") == table("docs/performance.md", "speed summary")
    rows = {row[0].strip("*"): row for row in table("docs/performance.md", "speed grid")}
    cells = runpy.run_path(str(ROOT / "benchmarks/cells.py"))["GRID"]
    assert list(rows) == [cell.name for cell in cells]
    summary = table("README.md", "speed summary")
    assert {row[0] for row in summary} == {cell.group for cell in cells} - {None}
    for group, *figures in summary:
        members = [rows[cell.name] for cell in cells if cell.group == group]
        for figure, column in zip(figures, (3, 5), strict=True):
            ratios = [float(row[column][:-1]) for row in members if row[column]]
            expected = [statistics.geometric_mean(ratios), min(ratios), max(ratios)] if ratios else []
            assert [*map(float, re.findall(r"[\d.]+", figure))] == pytest.approx(expected, abs=0.1)


def test_the_architecture_page_names_every_mixin():
    mixins = {name for file in PACKAGE.rglob("*.py") for name in re.findall(r"class (\w+Mixin)\b", file.read_text())}
    assert mixins == set(re.findall(r"`(\w+Mixin)`", (ROOT / "docs/architecture.md").read_text()))


def test_the_readme_links_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []
