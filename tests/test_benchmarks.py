"""The benchmarks take hours, so a mistake in their arguments must end them at once."""

import subprocess
import sys
from pathlib import Path

import pytest
from kit import some_of

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.mark.parametrize(
    ("script", "argument", "message"),
    some_of(
        [
            ("scores", "dqn-cartpole", "dqn-CartPole-v1"),
            ("suite", "pqn", "no budget for 'pqn'"),
            ("few_samples", "cheetah", "no task 'cheetah'"),
            ("staying", "--quick", "unrecognized arguments: --quick"),
            ("speed", "dqn-cartpol", "no workload 'dqn-cartpol'"),
            ("time_to_score", "--patience=0", "--patience must be"),
            ("parity", "dqn-pong", "no workload 'dqn-pong'"),
            ("compiled", "ppo-cartpol", "no workload 'ppo-cartpol'"),
            ("small_networks", "sac", "no workload 'sac'"),
            ("interfaces", "--only=eval", "invalid choice"),
            ("actors", "0", "num_envs"),
            ("stand_in", "--quick", "unrecognized arguments: --quick"),
            ("games", "chess", "no game 'chess'"),
            ("privileged", "--quick", "unrecognized arguments: --quick"),
            ("plain_scan", "--quick", "unrecognized arguments: --quick"),
            ("replay", "--quick", "unrecognized arguments: --quick"),
            ("scaling", "--quick", "unrecognized arguments: --quick"),
        ],
        lambda script, *_: script == "scores",
    ),
)
def test_a_bad_argument_is_named_before_any_work(script, argument, message, tmp_path):
    command = [sys.executable, BENCHMARKS / f"{script}.py", argument]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=120, check=False)
    assert result.returncode
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert not result.stdout
