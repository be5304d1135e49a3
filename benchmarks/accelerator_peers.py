"""The compiled loop beside Rejax and Brax's trainer, in steps a second after compiling. accelerator.py calls this."""

import importlib.util
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from console import print_table
from peers import HERE, rejax_variables, settings_in
from processes import OutOfTimeError, json_in, run_process

from troupe.configs.yaml_text import dump_yaml, read_mapping
from troupe.experiments.storage.logs import read_rows

_SECONDS_IN_ALL = 570
_WIDE = {"num_envs": 1024, "sequence_length": 32, "hidden_sizes": [256, 256]}


class Race(NamedTuple):
    workload: str
    changes: dict[str, Any]
    seeds: int = 1
    library: str = "gymnax"


RACES = {
    "PPO, CartPole": Race("ppo-cartpole", {"steps": 2**22}),
    "PPO, Breakout, 1,024 environments": Race("ppo-breakout", _WIDE | {"steps": 2**24}),
    "DQN, CartPole": Race("dqn-cartpole", {"steps": 2**17}),
    "PPO, CartPole, 32 seeds": Race("ppo-cartpole", {"steps": 2**22}, 32),
    "DQN, CartPole, 32 seeds": Race("dqn-cartpole", {"steps": 2**17}, 32),
    "PPO, Ant, 4,096 environments": Race("ppo-ant", {"steps": 4096 * 20 * 100}, library="brax"),
}


def troupes_rate(config: Path, seeds: int, limit: float) -> float:
    """Between the first run's first row with updates and its last but one, after which the runs end in turn."""
    out, command = config.with_name("runs"), ["sweep", "--seeds", seeds, "--vectorize"] if seeds > 1 else ["train"]
    words = [*command, "--config", config, "--eval-every", 0, "--eval-episodes", 1, "--loggers", "none", "--out", out]
    run_process(sys.executable, "-m", "troupe.cli.main", *words, limit=limit)
    first, *_, last, _ = (row for row in read_rows(min(out.rglob("metrics.jsonl"))) if row["learner_steps"])
    return seeds * (last["steps"] - first["steps"]) / (last["seconds"] - first["seconds"])


def peers_rate(config: Path, race: Race, variables: dict[str, str], limit: float) -> float:
    settings = json.dumps(settings_in(config) | {"eval_episodes": 0})
    if race.library == "brax":
        return json_in(run_process(sys.executable, HERE / "brax_peer.py", settings, limit=limit)[0])["steps_per_second"]
    words = ("vmap" if race.seeds > 1 else "turns", race.seeds, settings)
    figures = json_in(run_process(sys.executable, HERE / "rejax_peer.py", *words, limit=limit, variables=variables)[0])
    return figures["env_steps"] / (figures["train_seconds"] - figures["compile_seconds"])


def race_peers(rejax: Path, races: dict[str, Race] = RACES) -> None:
    """It ends within ten minutes, and names what it had no time for."""
    variables, rows, deadline = rejax_variables(rejax), [], time.monotonic() + _SECONDS_IN_ALL
    for name, race in races.items():
        cells = [f"left out, for lack of {race.library}", "", ""]
        if importlib.util.find_spec(race.library):
            with tempfile.TemporaryDirectory() as folder:
                workload = read_mapping(HERE / "compiled_workloads" / f"{race.workload}.yaml")
                (config := Path(folder, "config.yaml")).write_text(dump_yaml(workload | race.changes))
                try:
                    own = troupes_rate(config, race.seeds, deadline - time.monotonic())
                    peer = peers_rate(config, race, variables, deadline - time.monotonic())
                    cells = [f"{own:,.0f}", f"{peer:,.0f}", f"{own / peer:.2f}"]
                except OutOfTimeError:
                    cells[0] = "out of time"
        rows.append([name, "Brax" if race.library == "brax" else "Rejax", *cells])
        print(*rows[-1], file=sys.stderr, flush=True)
    print_table("workload | peer | Troupe, steps/s | the peer, steps/s | ratio", rows)
