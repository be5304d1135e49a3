"""Check and time Troupe on an accelerator, beside the CPU and other frameworks: `python benchmarks/accelerator.py`.

Every run is a new process with a cold compilation cache. Workloads whose extra is not installed are named and left out.
"""

import argparse
import importlib.util
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from accelerator_peers import race_peers
from accelerator_pong import race_on_pong
from console import print_table, run_main

from troupe.experiments.storage.logs import read_rows
from troupe.runtime.files import cache_folder

_WORKLOADS = shlex.quote(str(Path(__file__).with_name("workloads")))
TROUPE = [sys.executable, "-m", "troupe.cli.main"]
_TIMEOUT = 1800
_THREADS = "--actors 2 --replay memory"
_REPEATED = f"dqn --env CartPole-v1 --steps 5000 {_THREADS} --deterministic"
_PONG = "--env ALE/Pong-v5 --eval-episodes 0"


class Check(NamedTuple):
    words: str
    least_return: float
    needs: str = "troupe"


class Timing(NamedTuple):
    words: str
    steps: int
    cpu_steps: int  # fewer, where the CPU would take many minutes
    needs: str = "troupe"


# Random play scores about 20 on CartPole and -1,200 on Pendulum. PPO and IMPALA take their presets' steps: after
# 30k and 60k, their returns still range from 150 to 500 by seed, on a CPU too.
CHECKS = [
    Check("dqn --env CartPole-v1 --steps 30000 --prioritized", 150),
    Check("r2d2 --env CartPole-v1 --steps 30000", 100),
    Check("ppo --env CartPole-v1", 400),
    Check("ppo --env CartPole-v1 --products bfloat16", 400),
    Check("impala --env CartPole-v1", 400),
    Check("vmpo --env CartPole-v1 --steps 60000", 100),
    Check("pqn --env CartPole-v1 --steps 100000", 100),
    Check(f"ppo --env CartPole-v1 --steps 60000 {_THREADS} --policy-lag 1", 150),
    Check(f"impala --env CartPole-v1 --steps 100000 {_THREADS}", 150),
    Check(
        f"dqn --env CartPole-v1 --steps 30000 {_THREADS} --hidden-sizes 512 512", 150
    ),  # which acts on the accelerator
    *(Check(f"{agent} --env Pendulum-v1", -400) for agent in ("ddpg", "td3", "sac", "d4pg")),
    Check("ppo --env gymnax/CartPole-v1 --steps 100000", 150, "gymnax"),
    Check("dqn --env gymnax/CartPole-v1 --steps 50000 --prioritized", 100, "gymnax"),
    Check("td3 --env gymnax/Pendulum-v1", -400, "gymnax"),
]
TIMINGS = {
    "td3-pendulum": Timing(f"--config {_WORKLOADS}/td3-pendulum.yaml", 10_000, 4000),
    "ppo-cartpole": Timing(f"--config {_WORKLOADS}/ppo-cartpole.yaml", 50_176, 50_176),
    "PPO, Pong": Timing(f"ppo {_PONG}", 20_480, 5120, "ale_py"),
    "PPO, Pong, bfloat16": Timing(f"ppo {_PONG} --products bfloat16", 20_480, 0, "ale_py"),
    "DQN, Pong": Timing(f"dqn {_PONG} --min-replay-size 512 --replay-size 50000", 12_000, 2000, "ale_py"),
    "PPO, MinAtar Breakout, compiled, 1,024 environments": Timing(
        "ppo --env gymnax/Breakout-MinAtar --num-envs 1024 --sequence-length 32 --epochs 4 --minibatches 8 "
        "--hidden-sizes 256 256 --eval-episodes 0",
        2**24,
        2**18,
        "gymnax",
    ),
}


def train(words: str, on_cpu: bool = False) -> dict[str, Any]:
    """The run's summary, its devices, and its steps a second from its second row with updates."""
    with tempfile.TemporaryDirectory() as scratch:
        out, began = Path(scratch, "run"), time.monotonic()
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": scratch}
        command = [*TROUPE, "train", *shlex.split(words), "--eval-every", "0", "--loggers", "none", "--out", str(out)]
        environment |= {"JAX_PLATFORMS": "cpu"} if on_cpu else {}
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=_TIMEOUT)
        if result.returncode:
            raise SystemExit(f"troupe train {words} failed:\n{result.stderr[-3000:]}")
        _, first, *_, last = (row for row in read_rows(out / "metrics.jsonl") if row["learner_steps"])
        return json.loads((out / "summary.json").read_text()) | {
            "devices": json.loads((out / "run.json").read_text())["starts"][0]["devices"],
            "speed": (last["steps"] - first["steps"]) / (last["seconds"] - first["seconds"]),
            "process_seconds": time.monotonic() - began,
        }


def is_installed(words: str, module: str) -> bool:
    if importlib.util.find_spec(module) is None:
        print(f"left out, for lack of {module}: {words}", file=sys.stderr)
        return False
    return True


def row_of(check: Check) -> list[str]:
    try:
        run = train(check.words)
    except SystemExit as failure:  # the other checks still say something
        print(failure, file=sys.stderr, flush=True)
        return [f"`{check.words}`", "", "failed", "NO"]
    learns = run["eval_return"] >= check.least_return
    return [f"`{check.words}`", run["devices"], f"{run['eval_return']:.0f}", "yes" if learns else "NO"]


def check(jobs: int) -> bool:
    with ThreadPoolExecutor(jobs) as threads:
        rows = list(threads.map(row_of, [each for each in CHECKS if is_installed(each.words, each.needs)]))
        hashes = {run["params_sha256"] for run in threads.map(train, [_REPEATED] * 2)}
    print_table("run | on | return | learns", rows)
    print(f"Two runs of `{_REPEATED}` end {'alike' if len(hashes) == 1 else 'DIFFERENTLY'}.")
    return len(hashes) == 1 and all(row[-1] == "yes" for row in rows)


def time_workloads() -> None:
    rows = []
    for name, timing in TIMINGS.items():
        if is_installed(name, timing.needs):
            own = train(f"{timing.words} --steps {timing.steps}")
            cpu = train(f"{timing.words} --steps {timing.cpu_steps}", on_cpu=True) if timing.cpu_steps else None
            beside = [f"{cpu['speed']:,.0f}", f"{own['speed'] / cpu['speed']:.1f}"] if cpu else ["", ""]
            rows.append([name, own["devices"], f"{own['speed']:,.0f}", *beside])
            print(*rows[-1], f"(whole process {own['process_seconds']:.0f} s)", file=sys.stderr, flush=True)
    print_table("workload | on | steps/s | steps/s on the CPU | ratio", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["checks", "timings", "peers", "pong"])
    parser.add_argument(
        "--rejax", type=Path, default=cache_folder() / "rejax", help="where Rejax is, or is to be installed"
    )
    parser.add_argument("--jobs", type=int, default=4, help="checks to run side by side; timings run alone")
    arguments = parser.parse_args()
    probe = [sys.executable, "-c", "import jax; print(jax.default_backend())"]
    if subprocess.run(probe, capture_output=True, text=True, timeout=_TIMEOUT).stdout.strip() in ("cpu", ""):
        raise SystemExit("JAX finds no accelerator here. For an NVIDIA GPU, install the `cuda` extra.")
    learns = arguments.only not in (None, "checks") or check(max(arguments.jobs, 1))
    if arguments.only in (None, "timings"):
        time_workloads()
    if arguments.only in (None, "peers"):
        race_peers(arguments.rejax)
    if arguments.only in (None, "pong"):
        race_on_pong()
    if not learns:
        raise SystemExit("some checks failed.")


if __name__ == "__main__":
    run_main(main)
