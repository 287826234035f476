"""The README, the docs and the examples say what the package does."""

import doctest
import re
import runpy
from pathlib import Path

import pytest

from sb3_shapefix.spaces import observations, tree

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
    runpy.run_path(str(script), run_name="__main__")  # each ends by asserting what it has learnt
    assert capsys.readouterr().out


def test_the_differences_are_those_of_the_scenarios():
    generator = runpy.run_path(str(ROOT / "docs/make_differences.py"))
    assert generator["PAGE"].read_text() == generator["current_page"](), "run docs/make_differences.py"


@pytest.mark.parametrize("module", [observations, tree])
def test_docstring_examples(module):
    result = doctest.testmod(module)
    assert result.attempted and not result.failed
