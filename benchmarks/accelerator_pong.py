"""Pong beside the emulators alone and Stable-Baselines3, in steps a second after compiling, for accelerator.py."""

import importlib.util
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from console import print_table
from peers import HERE, settings_in
from processes import OutOfTimeError, json_in, run_process

from troupe.configs.yaml_text import dump_yaml, read_mapping
from troupe.environments.suites.atari import make_atari_batch
from troupe.experiments.storage.logs import read_rows
from troupe.runtime.xla.threads import usable_cores

_SECONDS_IN_ALL = 570
_EMULATOR_SECONDS = 5.0
_THREADS = {"actors": 2, "replay": "memory"}
_PPO, _DQN = (read_mapping(HERE / "workloads" / f"{agent}-pong.yaml") for agent in ("ppo", "dqn"))
_IMPALA = {"agent": "impala", "env": "ALE/Pong-v5", "sequence_length": 20, "batch_size": 32, "eval_episodes": 0}
_WAITS = ("environments", "inference", "replay", "updates")


class Race(NamedTuple):
    workload: dict[str, Any]
    environments: int  # in all
    steps: int
    own: dict[str, Any]  # what Troupe does and the peer cannot
    beside_sb3: bool = False


RACES = {
    "PPO, 128 environments": Race(_PPO, 128, 8 * 128 * 128, _THREADS | {"policy_lag": 1}),
    "IMPALA, 128 environments": Race(_IMPALA, 128, 8 * 128 * 128, _THREADS),
    "PPO, 8 environments": Race(_PPO, 8, 32 * 8 * 128, _THREADS | {"policy_lag": 1}, beside_sb3=True),
    "DQN, 4 environments": Race(_DQN, 4, 12_000, _THREADS, beside_sb3=True),
}


def emulators_rate(count: int) -> float:
    """Of ALE's own batch on all cores, with random actions."""
    batch, random, steps = make_atari_batch("ALE/Pong-v5", count), np.random.default_rng(0), 0
    assert batch
    batch.reset(seed=0)
    began = time.monotonic()
    while (seconds := time.monotonic() - began) < _EMULATOR_SECONDS:
        batch.step(random.integers(6, size=count))
        steps += count
    batch.close()
    return steps / seconds


def troupes_figures(config: Path, limit: float) -> tuple[float, str]:
    """Its rate over the later half of the run, and what it waited for most there."""
    out = config.with_name("run")
    words = ["train", "--config", config, "--loggers", "none", "--out", out]
    run_process(sys.executable, "-m", "troupe.cli.main", *words, limit=limit)
    rows = list(read_rows(out / "metrics.jsonl"))[:-1]  # the last waits for the last updates
    first, *later = [row for row in rows if 2 * row["steps"] >= rows[-1]["steps"]]
    shares = {name: np.mean([row.get(f"waiting/{name}", 0) for row in later]) for name in _WAITS}
    most = max(shares, key=shares.__getitem__)
    rate = (later[-1]["steps"] - first["steps"]) / (later[-1]["seconds"] - first["seconds"])
    return rate, f"{most} {shares[most]:.0%}"


def sb3s_rate(config: Path, limit: float) -> float:
    words = ("sb3", usable_cores(), json.dumps(settings_in(config)))
    return json_in(run_process(sys.executable, HERE / "peer.py", *words, limit=limit)[0])["later_steps_per_second"]


def race_on_pong(races: dict[str, Race] = RACES) -> None:
    """It ends within ten minutes, and names what it had no time for."""
    if not importlib.util.find_spec("ale_py"):
        print("left out, for lack of ale_py: Pong", file=sys.stderr)
        return
    rows, alone, deadline = [], dict[int, float](), time.monotonic() + _SECONDS_IN_ALL
    for name, race in races.items():
        settings = race.workload | {"steps": race.steps}
        cells = ["out of time", "", "", "", "", ""]
        with tempfile.TemporaryDirectory() as folder:
            config = Path(folder, "config.yaml")
            try:
                config.write_text(
                    dump_yaml(settings | race.own | {"num_envs": race.environments // race.own["actors"]})
                )
                own, waits = troupes_figures(config, deadline - time.monotonic())
                rate = alone[race.environments] = alone.get(race.environments) or emulators_rate(race.environments)
                cells[:4] = f"{own:,.0f}", waits, f"{rate:,.0f}", f"{own / rate:.2f}"
                if race.beside_sb3 and not importlib.util.find_spec("stable_baselines3"):
                    cells[4] = "not installed"
                elif race.beside_sb3:
                    cells[4] = "out of time"
                    config.write_text(dump_yaml(settings | {"num_envs": race.environments}))
                    peer = sb3s_rate(config, deadline - time.monotonic())
                    cells[4:] = f"{peer:,.0f}", f"{own / peer:.2f}"
            except OutOfTimeError:
                pass  # the cells say so
        rows.append([name, *cells])
        print(*rows[-1], file=sys.stderr, flush=True)
    print_table(
        "workload | Troupe, steps/s | waits most for | emulators alone | ratio | Stable-Baselines3 | ratio", rows
    )
