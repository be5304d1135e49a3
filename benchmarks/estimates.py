"""Measure `estimate`, and the checkpoint that it chooses offline: `python benchmarks/estimates.py [TASK...]`.

On each task, ten controllers of differing quality log episodes with random actions mixed in. Each controller is then
estimated from all those logs, and played from the same first states. The task `best` trains TD3+BC on logs alone.
"""

import argparse
import functools
import itertools
import json
import tempfile
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import controllers
import gymnasium
import industry
import numpy as np
import scipy.stats
from console import print_table, run_main

from troupe.agents import td3bc
from troupe.experiments import estimate, record, train
from troupe.learners import Loss, LossInputs
from troupe.replay import Transition
from troupe.runtime.xla.threads import use_one_thread

Controller = Callable[[np.ndarray], Any]
_DISCOUNT, _HORIZON, _EPISODES, _RANDOM_SHARE = 0.99, 600, 100, 0.3
TASKS: dict[str, tuple[Callable[[], gymnasium.Env], list[Controller]]] = {
    "CartPole": (
        functools.partial(gymnasium.make, "CartPole-v1", max_episode_steps=200),
        [
            functools.partial(controllers.balance, weights=(0, speed, 3, spin))
            for speed, spin in zip(
                (*[0] * 6, -1, -0.5, -0.2, 0.5), (-1, -0.2, -0.05, 0, 0.02, 0.05, *[1] * 4), strict=True
            )
        ],
    ),
    "Pendulum": (
        functools.partial(gymnasium.make, "Pendulum-v1"),
        [
            functools.partial(controllers.swing_up, most=most)
            for most in (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.7, 1, 1.4, 2)
        ],
    ),
    "Thermostat": (
        industry.Thermostat,
        [functools.partial(controllers.heat, kelvin=kelvin) for kelvin in np.linspace(291, 296.4, 10)],
    ),
}


def write_logs(env: gymnasium.Env, players: Sequence[Controller], seed: int, path: Path) -> None:
    random, rows = np.random.default_rng(seed), []
    env.action_space.seed(seed)
    for number, player in zip(range(_EPISODES), itertools.cycle(players)):
        (seen, _), ends = env.reset(seed=1000 * seed + number), [False]
        while not any(ends):
            action = env.action_space.sample() if random.random() < _RANDOM_SHARE else player(seen)
            after, reward, *ends, _ = env.step(action)
            rows.append((seen, action, reward, after, *ends))
            seen = after
    names = ("observations", "actions", "rewards", "next_observations", "terminations", "truncations")
    np.savez(path, **dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True)))


def true_return(env: gymnasium.Env, player: Controller, seed: int) -> float:
    """Plays on past the time limit, as an estimate counts."""
    total = 0.0
    for number in range(_EPISODES):
        seen, _ = env.reset(seed=1000 * seed + number)
        for step in range(_HORIZON):
            seen, reward, terminated, *_ = env.unwrapped.step(player(seen))
            total += _DISCOUNT**step * float(reward)
            if terminated:
                break
    return total / _EPISODES


def judge_estimates(task: str, seed: int, folder: Path) -> list[Any]:
    env, players = TASKS[task][0](), TASKS[task][1]
    write_logs(env, players, seed, path := folder / "logs.npz")
    pairs = [(estimate(each, path, seed=seed), true_return(env, each, seed)) for each in players]
    print(*(f"{task}: {truth:.4g} is {str(found).splitlines()[0]}" for found, truth in pairs), sep="\n", flush=True)
    given = [(found, truth) for found, truth in pairs if found.mean_return is not None]
    means, truths = np.array([(found.mean_return, truth) for found, truth in given]).T
    covered = sum(found.low <= truth <= found.high for found, truth in given)
    error = np.median(abs(means - truths)) / np.ptp(truths)
    return [task, seed, len(given), f"{scipy.stats.spearmanr(means, truths)[0]:.2f}", covered, f"{error:.0%}"]


def letting_go(step: LossInputs[Transition], config: Any, networks: Any) -> Loss:
    """TD3+BC's loss, in which the critic's weight rises from 0.03 to 300, so that the policy leaves the data."""
    weight = 0.03 * 1e4**step.progress
    return td3bc.policy_loss(step, types.SimpleNamespace(value_weight=weight), networks)


def judge_best(seed: int, folder: Path) -> list[Any]:
    """Trains twice to the same parameters: on the logs alone, and with the environment, to know the true returns."""
    record(controllers.swing_up, path := folder / "logs.npz", env="Pendulum-v1", episodes=20, seed=seed)
    settings = {"dataset": path, "steps": 10_000, "seed": seed, "learning_rate_schedule": "constant", "quiet": True}

    def scores(name: str, **own: Any) -> list[dict[str, float]]:
        log = train("td3bc", out=folder / name, loss={"policy": letting_go}, **settings, **own).folder / "metrics.jsonl"
        return [
            row for row in map(json.loads, log.read_text().splitlines()) if {"untried_share", "eval_return"} & {*row}
        ]

    guesses, returns = (
        scores("blind"),
        [row["eval_return"] for row in scores("played", env="Pendulum-v1", eval_episodes=50)],
    )
    ranks = [(row.get("estimated_return", -np.inf), -row["untried_share"], row["steps"]) for row in guesses]
    print(*zip(ranks, returns, strict=True), sep="\n")
    chosen, last, best = returns[ranks.index(max(ranks))], returns[-1], max(returns)
    return [seed, *(f"{each:.0f}" for each in (last, chosen, best)), f"{(chosen - last) / (best - last or 1):.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=[*TASKS, "best"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    if unknown := set(arguments.tasks) - {*TASKS, "best"}:
        parser.error(f"there is no task '{unknown.pop()}'. There are {', '.join(TASKS)} and best.")
    use_one_thread()
    estimates, choices = [], []
    for task, seed in itertools.product(arguments.tasks, arguments.seeds):
        with tempfile.TemporaryDirectory() as folder:
            if task == "best":
                choices.append(judge_best(seed, Path(folder)))
            else:
                estimates.append(judge_estimates(task, seed, Path(folder)))
    print_table("task | seed | estimated | rank correlation | intervals that hold the truth | median error", estimates)
    print_table("seed | last checkpoint | chosen | truly best | share of the way", choices)


if __name__ == "__main__":
    run_main(main)
