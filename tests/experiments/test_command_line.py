import importlib.metadata
import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from kit import TROUPE, flags, rows_of, small, summary_of, troupe

from troupe.cli.commands import COMMANDS
from troupe.cli.main import main


def test_a_run_is_quiet_repeats_from_its_config_and_is_never_overwritten(capsys):
    first = troupe("train", "DQN", *flags(small("dqn", loggers=["tensorboard"], steps="1.6e3")), "--out", "one")
    assert first.returncode == 0, first.stderr
    assert all(
        line.startswith(("Training dqn", "The learner runs on CPU", "Seconds spent")) or "/" in line.split()[0]
        for line in first.stderr.splitlines()
    )
    assert summary_of("one").keys() >= {"env_steps", "learner_steps", "eval_return", "train_seconds", "params_sha256"}
    assert (summary_of("one")["env_steps"], summary_of("one")["learner_steps"]) == (1600, 776)
    assert "jax" in json.loads(Path("one/run.json").read_text())["starts"][0]["packages"]

    assert main(["train", "dqn", "--config", "one/config.yaml", "--out", "two"]) == 0
    assert main(["train", "--config", "one/config.yaml", "--seed", "1", "--out", "three"]) == 0
    assert (
        summary_of("one")["params_sha256"] == summary_of("two")["params_sha256"] != summary_of("three")["params_sha256"]
    )

    before = rows_of("one")
    assert main(["train", "ppo", "--env", "CartPole-v1", "--out", "one"]) == 1
    assert "never overwritten" in capsys.readouterr().err
    assert rows_of("one") == before
    assert main(["eval", "one", "--json", "--episodes", "3"]) == 0
    scores = {"mean_return": 8, "std_return": 0, "episodes": 3, "cut_episodes": 0}
    assert json.loads(capsys.readouterr().out) == scores | {"checkpoint": "last", "checkpoint_steps": 1600}


def test_each_command_that_uses_a_run_prints_what_it_made(trained, capsys):
    def printed(line):
        assert main(line.split()) == 0
        return capsys.readouterr().out

    trained("ppo")
    capsys.readouterr()
    first, second = printed("eval run --episodes 1 --max-steps 3").splitlines()
    assert first.endswith("over 1 episode, with the last checkpoint (step 256)") and second.startswith("1 of them had")
    assert printed("record run --dataset data.npz --episodes 2 --random-fraction 0.5").startswith("2 episodes of mean")
    assert np.load("data.npz")["rewards"].shape == (16,)
    assert Path(printed("export run").strip()).samefile("run/policy.jax")
    assert "<svg" in Path(printed("plot run --out plots/curves.svg --x updates --title Cue").strip()).read_text()
    assert printed("compare run").splitlines()[3].split()[:4] == ["ppo", "1", "1", "256"]
    assert "--learning-rate" in (shown := printed("help resume run")) and "--hidden-sizes" not in shown
    assert printed("--version").strip() == importlib.metadata.version("troupe-rl")
    assert "my.key" in printed("key my.key") and Path("my.key").stat().st_mode & 0o777 == 0o600


def test_a_terminal_gets_a_bar():
    ours, theirs = pty.openpty()
    command = [*TROUPE, "train", "ppo", *flags(small("ppo"))]
    with subprocess.Popen(command, stderr=theirs, env=os.environ | {"TERM": "xterm"}):
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError, match="Input/output"):
            while chunk := os.read(ours, 4096):
                shown += chunk
    assert all(word in shown.decode() for word in ("━", "256/256", "return", "steps/s"))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("trian dqn", "Did you mean train"),
        ("train dqm --env CartPole-v1", "Did you mean dqn"),
        ("train dqn", "--env"),
        ("train dqn --env", "needs a value"),
        ("train dqn --env CartPol-v1", "Did you mean CartPole-v1"),
        ("train dqn --env CartPole-v1 --lerning-rate 1", "Did you mean --learning-rate"),
        ("train dqn --env CartPole-v1 --steps -5", "--steps must be at least 1"),
        ("train dqn --env CartPole-v1 --replay reverp", "Did you mean reverb"),
        ("train dqn --env Pendulum-v1", "Box(-2.0, 2.0, (1,)). Try ddpg, td3"),
        ("train td3 --env toys:Spaces --env-args action=unbounded", "needs bounded continuous actions"),
        ("train ppo --env CartPole-v1 --sequence-length 32 --minibatches 7", "256 does not divide among 7 minibatches"),
        ("train dqn --env CartPole-v1 --devices 2 --batch-size 33", "33 does not divide among 2 devices"),
        ("train dqn --env CartPole-v1 --replay-size 10", "min_replay_size (1000) is above replay_size (10)"),
        ("train dqn --env CartPole-v1 --replay-size 1e12 --no-prioritized", "needs up to 60.0 TB"),
        ("train dqn --env CartPole-v1 --actors 2 --learners 2 --replay memory", "--replay reverb"),
        ("train dqn --env CartPole-v1 --optimizer adma", "Did you mean adam"),
        ("train dqn --env CartPole-v1 --loggers tensorbord", "Did you mean tensorboard"),
        ("train dqn --env CartPole-v1 --loss quantile", "--q-loss quantile"),
        ("train dqn --env CartPole-v1 --loss toys:box", "(step, config, networks)"),
        ("train dqn --env CartPole-v1 --loss plugins:scaled --loss-settings scael=1", "Did you mean scale"),
        ("train dqn --env CartPole-v1 --loss plugins:scaled --loss-settings scale=big", "scale must be a number"),
        ("train td3 --env Pendulum-v1 --loss plugins:scaled", "--loss critic=plugins:scaled or --loss policy="),
        ("train toys:box --env CartPole-v1", "config: MyConfig"),
        ("train bc --env CartPole-v1", "--dataset"),
        ("train ppo CartPole-v1", "write --env CartPole-v1"),
        ("train ppo --env CartPole-v1 --gamma 0.9", "Did you mean --discount"),
        ("eval nowhere", "does not exist"),
        ("resume .", "no config.yaml"),
        ("actor --replay nowhere", "HOST:PORT"),
        ("actor", "add --replay HOST:PORT"),
        ("learner dqn --env CartPole-v1", "add --replay HOST:PORT"),
        ("resume . --index 1", "--learner-only"),
        ("train --env CartPole-v1", "name the agent first"),
        ("eval", "needs a run folder"),
        ("key", "needs a file to write"),
        ("record .", "Add --dataset"),
        ("compare . --json --markdown", "choose one"),
        ("compare .", "holds no run"),
        ("plot . --out curves.jpg", "must end in .png"),
        ("export . --out policy.pt", "End the name in .jax or .onnx"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_no_run(line, words, capsys):
    assert main(line.split()) == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert message.startswith("error: ")
    assert words in message
    assert not list(Path().glob("runs/*"))


def test_help_and_mistyped_flags_answer_without_loading_jax():
    lines = [
        ["--help"],
        ["list"],
        ["train", "vmpo", "--help"],
        ["train", "td3", "--sed", "1"],
        ["sweep", "ppo", "--env", "CartPole-v1", "--search", "discount=0.99..0.9"],
        ["sweep", "ppo", "--env", "CartPole-v1", "--eval-episodes", "0"],
        *([name, "-h"] for name in COMMANDS),
    ]
    program = "import sys\nfrom troupe.cli.main import main\n"
    program += f"for line in {lines}: main(line)\nassert 'jax' not in sys.modules"
    shown = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert all(text in shown for text in ("--top-fraction X", "bounded continuous", "Pendulum-v1", "--allow"))


def test_help_lists_the_flags_of_an_add_on_under_its_name(capsys):
    assert main(["train", "dqn", "--add", "rnd", "--help"]) == 0
    assert "--rnd-scale X" in capsys.readouterr().out.partition("The add-on rnd:")[2]


def test_a_missing_extra_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "mujoco", None)
    assert main(["train", "ppo", "--env", "Hopper-v5"]) == 1
    assert "the 'mujoco' extra" in capsys.readouterr().err


@pytest.mark.parametrize(("width", "threads"), [(16, "1"), pytest.param(1024, None, marks=pytest.mark.slow)])
def test_small_updates_get_one_thread_before_jax_starts(width, threads):
    Path("spy.py").write_text(
        "import os\n"
        "from jax._src import xla_bridge\n"
        "real = xla_bridge.xla_client.make_cpu_client\n"
        "def make(*arguments, **options):\n"
        "    print('threads', os.environ.get('PJRT_NPROC'))\n"
        "    return real(*arguments, **options)\n"
        "xla_bridge.xla_client.make_cpu_client = make\n"
        "from toys import Cue\n"
    )
    words = flags(small("dqn", env="spy:Cue", steps=64, hidden_sizes=[width, width]))
    environment = {name: value for name, value in os.environ.items() if name != "PJRT_NPROC"}
    printed = subprocess.check_output([*TROUPE, "train", "dqn", *words], env=environment, text=True, timeout=400)
    assert printed.startswith(f"threads {threads}\n")
