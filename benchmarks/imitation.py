"""Measure GAIL, SQIL, DAgger and the Lagrangian add-on: `python benchmarks/imitation.py [PATTERN...]`.

A pattern chooses rows by their names, as in 'gail*'. Every policy is judged on 20 episodes with the true rewards.
"""

import argparse
import fnmatch
import functools
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import controllers
from console import print_table, run_main

from troupe.configs.typed_text import read_pairs
from troupe.experiments import evaluate, load_dataset, record, train
from troupe.runtime.xla.threads import use_one_thread

_CONTROLLERS = {"CartPole-v1": controllers.balance, "Pendulum-v1": controllers.swing_up}
_teachers = tempfile.TemporaryDirectory()
Settings = dict[str, Any]


@functools.cache
def expert_at(task: str) -> Any:
    """Returns a controller, or else a run of PPO."""
    out = Path(_teachers.name, task)
    return _CONTROLLERS.get(task) or train("ppo", task, steps=200_000, preset="none", eval_every=0, out=out, quiet=True)


def played(player: Any, task: str) -> float:
    return evaluate(player, env=task, episodes=20, seed=1000).mean_return


@functools.cache
def random_and_expert(task: str) -> tuple[float, float]:
    return played("random", task), played(expert_at(task), task)


def share(player: Any, task: str) -> list[float]:
    """Returns how far a policy gets from random play to the expert."""
    low, high = random_and_expert(task)
    return [(played(player, task) - low) / (high - low)]


def imitate(add_on: str, agent: str, task: str, steps: int, settings: Settings) -> list[float]:
    record(expert_at(task), expert := f"{settings['out']}.npz", env=task, episodes=4, seed=settings["seed"])
    own = {"env_args": {"task": task}, "add": [add_on], "expert": expert, "steps": steps, "eval_episodes": 0}
    return share(train(agent, "controllers:without_rewards", **own | settings), task)


def three_episodes(task: str, settings: Settings) -> str:
    record(expert_at(task), path := f"{settings['out']}.npz", env=task, episodes=3, seed=settings["seed"])
    return path


def ask_the_teacher(task: str, settings: Settings) -> list[float]:
    """Has as many steps labelled as BC gets."""
    steps = load_dataset(three_episodes(task, settings)).transitions().size
    return share(train("dagger", task, teacher=expert_at(task), steps=steps, eval_episodes=0, **settings), task)


def clone(task: str, settings: Settings) -> list[float]:
    path = three_episodes(task, settings)
    return share(train("bc", task, dataset=path, steps=5000, eval_episodes=0, **settings), task)


def keep_the_budget(agent: str, steps: int, settings: Settings) -> list[float]:
    """Returns the best checkpoint's share of the best return and of the budget, and then the last one's."""
    own = {"add": ["lagrangian"], "lagrangian_budget": [controllers.Haul.budget], "steps": steps}
    result, best = train(agent, controllers.Haul, **own | settings), controllers.Haul.best_return()
    checkpoints = ["last" if result.best_eval_return is None else "best", "last"]
    scores = [evaluate(result, checkpoint=each, episodes=1) for each in checkpoints]
    return [
        part
        for each in scores
        for part in (each.mean_return / best, each.info["info/cost"] / own["lagrangian_budget"][0])
    ]


def _imitating(add_on: str, agent: str, task: str, steps: int) -> tuple[str, Callable[[Settings], list[float]]]:
    return f"{add_on} on {agent}, {task}, {steps // 1000}k", functools.partial(imitate, add_on, agent, task, steps)


ROWS = dict(
    [
        _imitating("gail", "ppo", "CartPole-v1", 80_000),
        _imitating("gail", "ppo", "Pendulum-v1", 200_000),
        _imitating("gail", "sac", "CartPole-v1", 15_000),
        _imitating("gail", "sac", "Pendulum-v1", 15_000),
        _imitating("sqil", "dqn", "CartPole-v1", 30_000),
        _imitating("sqil", "sac", "Pendulum-v1", 15_000),
        ("dagger, LunarLander-v3, three episodes", functools.partial(ask_the_teacher, "LunarLander-v3")),
        ("bc, LunarLander-v3, three episodes", functools.partial(clone, "LunarLander-v3")),
        ("dagger, Hopper-v5, three episodes", functools.partial(ask_the_teacher, "Hopper-v5")),
        ("bc, Hopper-v5, three episodes", functools.partial(clone, "Hopper-v5")),
        ("lagrangian on ppo, Haul, 200k", functools.partial(keep_the_budget, "ppo", 200_000)),
        ("lagrangian on sac, Haul, 15k", functools.partial(keep_the_budget, "sac", 15_000)),
    ]
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--set", default="", help="FIELD=VALUE,FIELD=VALUE")
    arguments = parser.parse_args()
    use_one_thread()
    rows, changes = [], {"quiet": True} | (read_pairs(arguments.set) if arguments.set else {})
    for name in ROWS:
        if any(fnmatch.fnmatch(name, pattern) for pattern in arguments.patterns):
            with tempfile.TemporaryDirectory() as folder:
                seeds = [{"seed": seed, "out": Path(folder, str(seed))} for seed in arguments.seeds]
                results = [ROWS[name](changes | each) for each in seeds]
            each = "; ".join(" / ".join(f"{figure:.2f}" for figure in result) for result in results)
            rows.append([name, f"{statistics.median(result[0] for result in results):.2f}", each])
    print_table("method, task and steps | median share | each seed", rows)


if __name__ == "__main__":
    run_main(main)
