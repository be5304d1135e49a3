"""The code in the docs runs as it is typed, but for its size, and their links lead somewhere.

Each page runs from top to bottom in one empty folder. The README's commands, and those that set variables or start
other processes, go through the installed `troupe`. The others call its `main`, which spares each the imports.
"""

import functools
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from kit import ROOT, summary_of
from manual import PAGES, Command, size_flags, steps_of

import troupe.experiments
from troupe.cli.main import main

EXECUTABLE = Path(sys.executable).with_name("troupe")
SET_FOR_THE_TESTS = ("PYTHONPATH", "PJRT_NPROC")
NEED_A_PROCESS = {"--actors", "--learners", "--launcher", "--devices", "--deterministic", "--loggers", "--video"}
IN_CI = {"README", "logs-to-a-policy", "debugging-a-loss"}


def run_command(command, page, capfd):
    words = [EXECUTABLE, *command.words, *size_flags(command.words)]
    if page.name != "README.md" and not command.variables and NEED_A_PROCESS.isdisjoint(command.words):
        code, output = main(words[1:]), "".join(capfd.readouterr())
        assert code == 0 and "Traceback" not in output, f"troupe {shlex.join(words[1:])}\n{output}"
        return
    variables = {name: value for name, value in os.environ.items() if name not in SET_FOR_THE_TESTS}
    done = subprocess.run(words, env=variables | command.variables, capture_output=True, text=True, timeout=900)
    report = f"troupe {shlex.join(words[1:])}\n{done.stdout}{done.stderr}"
    print(report)
    assert done.returncode == 0 and "Traceback" not in done.stderr, report


def has_code(page):
    return re.search(r"(?m)^```(python|sh|console)$", page.read_text())


@pytest.fixture
def own_modules(monkeypatch, tmp_path):
    """A page imports from its folder, as a script there would, and the next page does not see those modules."""
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    yield
    for file in tmp_path.glob("*.py"):
        sys.modules.pop(file.stem, None)


@pytest.mark.manual
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=() if page.stem in IN_CI else pytest.mark.slow) for page in filter(has_code, PAGES)],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_the_code_on_a_page_runs(page, monkeypatch, capfd, own_modules):
    def briefly(train, *arguments, **settings):
        settings |= {"min_replay_size": 16, "batch_size": 4} if arguments[0] == "r2d2" else {}  # of sequences
        return train(*arguments, **settings | {"steps": min(settings.get("steps", 1500), 1500), "eval_every": 0})

    monkeypatch.setattr(troupe.experiments, "train", functools.partial(briefly, troupe.experiments.train))
    names = {"__name__": "__main__"}
    for step in steps_of(page):
        if isinstance(step, Command):
            run_command(step, page, capfd)
        elif step.file:
            Path(step.file).write_text(step.code)
        else:
            exec(step.code.replace("30_000", "2000"), names)
    runs = [file.parent for file in Path().rglob("run.json") if not file.with_name("failure.json").exists()]
    assert runs or names["learner"].steps > 0
    assert [run for run in runs if not summary_of(run)["learner_steps"]] == []


def test_every_block_is_of_a_known_kind():
    assert sum(isinstance(step, Command) for page in PAGES for step in steps_of(page)) > 40


@pytest.mark.parametrize(
    "block",
    [
        "```\ntroupe list\n```",
        "```bash\ntroupe list\n```",
        "- item\n  ```sh\n  troupe list\n  ```",
        "```sh\npython train.py\n```",
        "```sh\ntroupe list | head\n```",
        '```sh\ntroupe eval "$RUN"\n```',
        "```console\ntroupe list\n```",
        "```sh\ntroupe train ppo --ray-address auto\n```",
        "```sh\n#!/bin/bash\n#SBATCH --nodes=2\nsrun troupe list\n```",
    ],
)
def test_a_line_that_would_not_be_run_is_an_error(block):
    Path("page.md").write_text(block + "\n")
    with pytest.raises(AssertionError):
        steps_of(Path("page.md"))


def test_links_lead_to_files_and_headings():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]+)(?:#([^)]+))?\)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.+)", (page.parent / target).read_text().lower())
                assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings], (page, anchor)


@pytest.mark.parametrize("name", ["api", "commands"])
def test_the_generated_pages_are_what_the_code_gives(name):
    command = [sys.executable, "-P", ROOT / "scripts/api_reference.py", name]
    built = subprocess.run(command, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    assert built.stdout == (ROOT / f"docs/reference/{name}.md").read_text(), "run scripts/api"
