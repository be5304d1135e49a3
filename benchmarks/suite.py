"""Measure how well agents learn with no settings given: `python benchmarks/suite.py [AGENT...]`.

It trains with presets turned off, on the held-out tasks, and prints each task's share: how far the final policy gets
from random play to a good return. With --tuning it takes the other tasks, and seeds from 100. There, --set changes
settings, and --search compares several by a sweep on each task. Runs are kept in --out, so a second call goes on from
the first, and several calls at once share the work.
"""

import argparse
import contextlib
import fnmatch
import functools
import json
import statistics
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from console import print_table, run_main
from peers import HERE, peers_python
from suite_tasks import HELD_OUT, STEPS, TUNING, Task, suits

from troupe.configs.typed_text import read_pairs
from troupe.experiments import check, record, sweep, train
from troupe.runtime.files import cache_folder
from troupe.runtime.references import resolve
from troupe.runtime.xla.threads import use_one_thread

_EPISODES = 30


def kept(path: Path, measure: Callable[[], Any], wait: bool = True) -> Any:
    """Returns what `measure` gave before, or calls it. Unless told to `wait`, it leaves what another call is at."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(filelock.Timeout), filelock.FileLock(f"{path}.lock", timeout=86_400 if wait else 0):
        if not path.exists():
            path.write_text(json.dumps(measure()))
        return json.loads(path.read_text())


def random_and_good(task: Task) -> tuple[float, float]:
    random_return = check(task.env, seconds=3, **task.opening).random_return
    assert random_return is not None
    if task.good is not None:
        return random_return, task.good
    env, total = resolve(task.env)(), 0.0
    for seed in range(100):
        (seen, _), is_over = env.reset(seed=seed), False
        while not is_over:
            seen, reward, _, is_over, _ = env.step(env.rule(seen))
            total += reward
    return random_return, total / 100


def share(task: Task, score: float | None, out: Path) -> float:
    low, high = kept(out / "ranges" / f"{task.name}.json", lambda: random_and_good(task))
    return 0.0 if score is None else float(np.clip((score - low) / (high - low), 0, 1))


def mixed_dataset(task: Task, out: Path) -> str:
    """Returns 60 episodes, of which PPO's final policy plays half, and the rest are random."""

    def write() -> str:
        settings = task.opening | {"steps": STEPS["ppo"] // 2, "preset": "none", "eval_episodes": 0}
        teacher = train("ppo", task.env, out=out / "data" / task.name, quiet=True, seed=1000, **settings)
        record(teacher, path := teacher.folder / "mixed.npz", episodes=60, random_fraction=0.5)
        return str(path)

    return kept(out / "data" / f"{task.name}.json", write)


def run_sweep(agent: str, task: Task, folder: Path, arguments: argparse.Namespace) -> dict[str, Any]:
    settings = task.opening | {"steps": STEPS[agent], "preset": "none", "eval_episodes": _EPISODES}
    settings |= {"eval_every": 0, "loggers": [], "seed": 100 * arguments.tuning, "seeds": arguments.seeds}
    settings |= {"dataset": mixed_dataset(task, arguments.out)} if agent == "iql" else {}
    settings |= read_pairs(arguments.set) if arguments.set else {}
    search = read_pairs(arguments.search) if arguments.search else None
    trials = sweep(agent, task.env, out=folder, search=search, rerun=False, quiet=True, **settings).trials
    seconds = [json.loads(path.read_text())["train_seconds"] for path in folder.glob("*/*/summary.json")]
    returns = {json.dumps(trial["values"]) if search else "": trial["returns"] for trial in trials}
    return {"returns": returns, "seconds": statistics.mean(seconds)}


def run_peer(agent: str, task: Task, arguments: argparse.Namespace) -> float:
    if not (path := arguments.out / "sb3" / f"{agent}-{task.name}-0.json").exists():
        path.parent.mkdir(exist_ok=True)
        command = [peers_python(arguments.peers), HERE / "suite_peer.py", agent, task.name, "0", path]
        subprocess.run(command, check=True, timeout=7200)
    return json.loads(path.read_text())["return"]


def rows_of(agent: str, tasks: list[Task], results: list[Any], arguments: argparse.Namespace) -> Iterator[list[str]]:
    out, has_peer = arguments.out, arguments.peer and agent in ("ppo", "dqn", "sac")
    for values in results[0]["returns"]:
        shares, peers = [], []
        for task, result in zip(tasks, results, strict=True):
            scores = result["returns"][values]
            shares.append(statistics.mean(share(task, score, out) for score in scores))
            peers += [share(task, run_peer(agent, task, arguments), out)] if has_peer else []
            each = "; ".join("failed" if score is None else f"{score:,.4g}" for score in scores)
            peer = f"{peers[-1]:.2f}" if peers else ""
            yield [f"{agent} {values}".strip(), task.name, f"{shares[-1]:.2f}", peer, each, f"{result['seconds']:.0f}"]
        peer = f"{statistics.mean(peers):.2f}" if peers else ""
        yield [f"{agent} {values}".strip(), "**mean**", f"**{statistics.mean(shares):.2f}**", peer, "", ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agents", nargs="*", default=list(STEPS))
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--tasks", nargs="+", default=["*"], help="patterns of the tasks' names")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--set", default="", help="FIELD=VALUE,FIELD=VALUE")
    parser.add_argument("--search", default="", help="FIELD=[A,B],FIELD=[C,D]")
    parser.add_argument("--peer", action="store_true", help="train Stable-Baselines3 with its defaults too")
    parser.add_argument("--peers", type=Path, default=cache_folder() / "peers", help="where it is installed")
    parser.add_argument("--out", type=Path, default=Path("runs/suite"))
    arguments = parser.parse_args()
    if unknown := set(arguments.agents) - STEPS.keys():
        parser.error(f"there is no budget for '{unknown.pop()}'. The agents are {', '.join(STEPS)}.")
    if not arguments.tuning and (arguments.set or arguments.search):
        parser.error("nothing is tuned on the held-out tasks. Add --tuning.")
    use_one_thread()
    chosen = TUNING if arguments.tuning else HELD_OUT
    chosen = [each for each in chosen if any(fnmatch.fnmatch(each.name, pattern) for pattern in arguments.tasks)]
    rows = []
    for wait in (False, True):
        for agent in arguments.agents:
            tasks, results = [task for task in chosen if suits(agent, task)], []
            for task in tasks:
                name = " ".join(filter(None, [agent, arguments.set, arguments.search, f"{arguments.seeds} seeds"]))
                measure = functools.partial(run_sweep, agent, task, arguments.out / name / task.name, arguments)
                results.append(kept(arguments.out / name / f"{task.name}.json", measure, wait))
            rows += rows_of(agent, tasks, results, arguments) if wait and tasks else []
    print_table("agent | task | share | Stable-Baselines3 | each seed's return | seconds", rows)


if __name__ == "__main__":
    run_main(main)
