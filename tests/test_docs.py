"""The code in the docs runs, and their links lead somewhere.

A Python block that starts with `# name.py` is saved under that name. Other Python and `console` blocks are run.
"""

import functools
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from kit import ROOT, rows_of

import troupe.experiments
from troupe.cli.main import main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks_of(page):
    return re.findall(r"^```(python|console)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page)], ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page, monkeypatch):
    def briefly(train, *arguments, **settings):
        return train(*arguments, **settings | {"steps": min(settings.get("steps", 1500), 1500), "eval_every": 0})

    monkeypatch.setattr(troupe.experiments, "train", functools.partial(briefly, troupe.experiments.train))
    monkeypatch.setattr(sys, "path", list(sys.path))
    names = {"__name__": "__main__"}
    for language, code in blocks_of(page):
        if language == "console":
            for line in code.splitlines():
                assert main(shlex.split(line.removeprefix("$ troupe "))) == 0
        elif name := re.match(r"# (\w+\.py)\n", code):
            Path(name[1]).write_text(code)
        else:
            exec(code.replace("30_000", "2000"), names)
    runs = list(Path("runs").glob("*"))
    assert runs or names["learner"].steps > 0
    assert all(rows_of(run)[-1]["learner_steps"] > 0 for run in runs)


def test_links_lead_to_files_and_headings():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]+)(?:#([^)]+))?\)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)
            if anchor:
                text = (page.parent / target).read_text().lower().replace("`", "")
                assert f"# {anchor.replace('-', ' ')}\n" in text, (page, anchor)


def test_the_api_reference_is_what_the_docstrings_give():
    built = subprocess.run([sys.executable, "-P", ROOT / "scripts/api_reference.py"], capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    assert built.stdout == (ROOT / "docs/api.md").read_text(), "run scripts/api"
