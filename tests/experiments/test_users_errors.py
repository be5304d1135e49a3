"""An error in a user's own code shows their line and the cause, and no frame of Troupe's or of a library's."""

import traceback
from pathlib import Path

import mistakes
import pytest
from kit import flags, small, train_small, troupe

from troupe.agents import build
from troupe.cli.main import main

GYMNAX = {"env": "gymnax/CartPole-v1"}
MISTAKES = {
    "Crashing": ({"env": "mistakes:Crashing"}, "KeyError: 'price'"),
    "unmakeable": ({"env": "mistakes:unmakeable"}, "FileNotFoundError"),
    "Misshapen": ({"env": "mistakes:Misshapen"}, "incompatible shapes"),
    "one_argument": (GYMNAX | {"randomize": "mistakes:one_argument"}, "a function of (key, params)"),
    "python_if": (GYMNAX | {"randomize": "mistakes:python_if"}, "boolean conversion"),
    "bad_loss": ({"loss": "mistakes:bad_loss"}, "contracting dimensions"),
    "bad_torso": ({"network": "mistakes:bad_torso"}, "cannot reshape"),
    "torso_of_two": ({"network": "mistakes:torso_of_two"}, "width"),
    "Narrow": ({"network": "mistakes:Narrow"}, "contracting dimensions"),
    "Inherited": ({"network": "mistakes:Inherited"}, "contracting dimensions"),
    "bad_optimizer": ({"optimizer": "mistakes:bad_optimizer"}, "beta"),
}


def assert_shows(text, name):
    lines = Path(mistakes.__file__).read_text().splitlines()
    number = next(number for number, line in enumerate(lines, 1) if line.endswith(f"# {name}"))
    assert f'mistakes.py", line {number},' in text and MISTAKES[name][1] in text, text
    assert "Traceback" not in text and text.count('  File "') == 1, text


@pytest.mark.parametrize("name", MISTAKES)
def test_the_command_shows_the_users_line_and_the_cause(name, capsys):
    assert main(["train", "dqn", *flags(small("dqn", **MISTAKES[name][0]))]) == 1
    assert_shows(capsys.readouterr().err, name)


def test_a_worker_process_shows_the_users_line_too(capfd):
    assert main(["train", "dqn", *flags(small("dqn", env="mistakes:Crashing", env_workers=2))]) == 1
    assert_shows(capfd.readouterr().err, "Crashing")


def test_an_actor_thread_shows_the_users_line_too(capsys):
    assert main(["train", "dqn", *flags(small("dqn", env="mistakes:Crashing", actors=2, replay="memory"))]) == 1
    assert_shows(capsys.readouterr().err, "Crashing")


@pytest.mark.parametrize(
    ("name", "way"),
    [
        ("Crashing", "sweep --seeds 2 --jobs 2"),
        pytest.param("Crashing", "train --actors 1", marks=pytest.mark.slow),
        pytest.param("bad_loss", "train --actors 1 --learners 2", marks=pytest.mark.slow),
    ],
)
def test_other_processes_show_the_users_line_too(name, way):
    command, *words = way.split()
    done = troupe(command, "dqn", *flags(small("dqn", **MISTAKES[name][0])), *words)
    assert done.returncode == 1 and MISTAKES[name][1] in done.stderr and f"# {name}" in done.stderr, done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    assert done.stderr.count('  File "') == done.stderr.count('mistakes.py", line'), done.stderr


def test_a_syntax_error_shows_its_line(capsys):
    Path("unfinished.py").write_text("def loss(step, config, networks:\n")
    assert main(["train", "dqn", *flags(small("dqn")), "--loss", "unfinished:loss"]) == 1
    text = capsys.readouterr().err
    assert 'unfinished.py", line 1' in text and "SyntaxError" in text and text.count('  File "') == 1


def learner_of(**settings):
    parts = build("dqn", "toys:Cue", **settings)
    return parts.learner(parts.table())


@pytest.mark.parametrize("call", [lambda **settings: train_small("dqn", **settings), learner_of])
def test_a_python_caller_gets_the_same_exception_with_the_users_frames(call):
    with pytest.raises(TypeError, match="contracting dimensions") as raised:
        call(loss=mistakes.bad_loss)
    files = [Path(frame.filename).name for frame in traceback.extract_tb(raised.value.__traceback__)]
    assert files[-1] == "mistakes.py"
    assert set(files) <= {"test_users_errors.py", "kit.py", "users_code.py", "mistakes.py"}


def test_a_variable_brings_back_the_whole_traceback(monkeypatch):
    monkeypatch.setenv("TROUPE_TRACEBACK", "1")
    with pytest.raises(KeyError) as raised:
        main(["train", "dqn", *flags(small("dqn", env="mistakes:Crashing"))])
    assert any(entry.path.name == "adapters.py" for entry in raised.traceback)


def test_a_fault_of_troupes_own_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr("troupe.experiments.training.launch.record_data", None)
    with pytest.raises(TypeError, match="not callable"):
        main(["train", "dqn", *flags(small("dqn"))])
