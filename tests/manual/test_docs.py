"""The documentation's code runs: each page from top to bottom, in an empty folder."""

import importlib
import re
from pathlib import Path

import matplotlib.pyplot as plt
import nbformat
import pytest
import tutorial

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
STALE = "run docs/tools/tutorial.py"


def code(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if code(page) and page != tutorial.PAGE], ids=lambda page: page.name
)
@pytest.mark.slow
def test_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(code(page), page.name, "exec", dont_inherit=True), {"__name__": "__main__"})


def test_the_notebook_is_made_from_the_tutorial():
    notebook = nbformat.read(tutorial.NOTEBOOK, as_version=4)
    nbformat.validate(notebook)
    assert notebook == tutorial.as_notebook(tutorial.PAGE.read_text("utf-8")), STALE
    cells = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    assert "\n\n".join(cells) == code(tutorial.PAGE).strip()


@pytest.mark.slow
def test_the_tutorial_prints_what_it_shows(tmp_path, monkeypatch):
    def without_figures(text):
        return re.sub(r"[\d.]+", "0", text).split()

    monkeypatch.chdir(tmp_path)
    variables = {}
    for step in tutorial.STEP.finditer(tutorial.PAGE.read_text("utf-8")):
        printed = tutorial.printed_by(step["code"], variables)
        assert bool(plt.get_fignums()) == bool(step["picture"])
        plt.close("all")
        assert "False" not in printed
        if "wrecked" in step["code"]:  # what else goes wrong in such a run depends on rounding
            assert "Rate too high" in printed
        else:
            assert without_figures(printed) == without_figures(step["printed"] or ""), STALE
    assert min(variables["scores"]["accuracy"], variables["own_accuracy"]) > 0.95


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for target in re.findall(r"\]\((?!http)([^)#]+)", prose):
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_the_demo_reaches_97_percent(seed, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    assert importlib.import_module("digits").train(seed)[1] >= 0.97
