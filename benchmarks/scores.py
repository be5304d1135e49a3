"""Measure the score table of docs/benchmarks.md: `python benchmarks/scores.py [PATTERN...]`.

Each row trains its preset on seeds counted from 0, and plays 100 episodes with the final policy. A pattern, such as
`ppo-*` or `*Pendulum*`, picks rows by name: AGENT-ENVIRONMENT, and the variant if any. Finished runs are kept in
--out, so a second call goes on from the first, and several calls at once share the work.
"""

import argparse
import fnmatch
import json
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import filelock
import jax
import optax
from console import print_table, run_main

from troupe.environments.suites import EnvironmentSource
from troupe.experiments import evaluate, plot, record, resume, train
from troupe.learners import LossInputs
from troupe.runtime.errors import TroupeError, suggestion
from troupe.runtime.extras import import_extra
from troupe.runtime.xla import use_one_thread

NO_VELOCITY = "troupe/CartPoleNoVelocity-v1"


@dataclass(frozen=True)
class Row:
    agent: str
    env: str
    target: str
    variant: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    teacher: str | None = None  # the row whose first seed records the dataset
    random_fraction: float = 0.0
    seeds: int = 5

    @property
    def name(self) -> str:
        return "-".join(filter(None, [self.agent, self.env.rpartition("/")[2], self.variant.replace(" ", "-")]))


def huber_critic_loss(step: LossInputs, config: Any, networks: Any) -> jax.Array:
    """Stands for a user's own loss."""
    batch = step.batch
    a_t = networks.policy(step.targets["policy"], batch.next_observation)
    q_t = networks.critics(step.targets["critic"], batch.next_observation, a_t).min(axis=0)
    q_tm1 = networks.critics(step.params["critic"], batch.observation, batch.action)
    return optax.huber_loss(q_tm1 - (batch.reward + batch.discount * q_t), delta=5.0).mean()


RECURRENT = ("r2d2", "ppo", "impala", "vmpo")
ROWS = [
    Row("dqn", "CartPole-v1", "475"),
    Row("dqn", "Acrobot-v1", "-90"),
    Row("dqn", "LunarLander-v3", "200"),
    Row("ppo", "CartPole-v1", "495"),
    Row("ppo", "Pendulum-v1", "-180"),
    Row("ppo", "LunarLander-v3", "240"),
    Row("dqn", "CartPole-v1", "475", "on reverb", {"replay": "reverb"}),
    Row("ppo", "CartPole-v1", "495", "on reverb", {"replay": "reverb"}),
    *(Row(agent, "Pendulum-v1", "-170") for agent in ("ddpg", "td3", "sac", "d4pg")),
    *(
        Row(agent, env, target)
        for env, target in (("CartPole-v1", "475"), ("Acrobot-v1", "-100"), ("Pendulum-v1", "-200"))
        for agent in ("impala", "vmpo")
    ),
    Row("bc", "CartPole-v1", "within 5% of the data", teacher="ppo-CartPole-v1"),
    Row("bc", "Pendulum-v1", "within 5% of the data", teacher="td3-Pendulum-v1"),
    Row("bc", "Pendulum-v1", "none", "half random", teacher="td3-Pendulum-v1", random_fraction=0.5),
    Row("crr", "Pendulum-v1", "above BC", "half random", teacher="td3-Pendulum-v1", random_fraction=0.5),
    *(
        Row(agent, env, target, "2 actors", {"actors": 2}, seeds=1)
        for agent, env, target in (
            ("ddpg", "Pendulum-v1", "-170"),
            ("td3", "Pendulum-v1", "-170"),
            ("impala", "Acrobot-v1", "-100"),
            ("vmpo", "Acrobot-v1", "-100"),
        )
    ),
    Row("dqn", "CartPole-v1", "475", "2 actors", {"actors": 2, "steps": 100_000}),  # unsteady, so on all seeds
    # Twice the batch for each update, so twice the steps.
    Row("ppo", "CartPole-v1", "495", "2 actors", {"actors": 2, "steps": 200_000}, seeds=1),
    Row(
        "td3",
        "Pendulum-v1",
        "-170",
        "2 actors with own loss",
        {"actors": 2, "loss": {"critic": huber_critic_loss}},
        seeds=1,
    ),
    *(Row(agent, NO_VELOCITY, "475") for agent in RECURRENT),
    *(Row(agent, NO_VELOCITY, "fails", "no core", {"core": "none"}, seeds=3) for agent in RECURRENT),
    Row("d4pg", "dm_control/cartpole-balance", "learns", seeds=1),
    Row("dqn", "bsuite/catch", "learns", seeds=1),
    Row("ppo", "HalfCheetah-v5", "1,443", seeds=3),
    Row("ppo", "Hopper-v5", "2,383", seeds=3),
    Row("ppo", "Walker2d-v5", "2,288", seeds=3),
    Row("td3", "HalfCheetah-v5", "9,346", seeds=2),
]


def measure(row: Row, seed: int, out: Path, wait: bool) -> dict[str, float] | None:
    """The run's score, or None if another call is at it and `wait` is false."""
    folder, score_file = out / row.name / f"seed-{seed}", out / row.name / f"score-{seed}.json"
    folder.parent.mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(folder.with_suffix(".lock"), timeout=86_400 if wait else 0):
            if not score_file.exists():
                settings = row.settings | ({"dataset": dataset_for(row, out)} if row.teacher else {})
                if folder.exists():
                    result = resume(folder, quiet=True)
                else:
                    result = train(row.agent, row.env, seed=seed, out=folder, eval_every=0, quiet=True, **settings)
                steps = result.env_steps or result.learner_steps
                score_file.write_text(
                    json.dumps({"steps": steps, "return": evaluate(folder, episodes=100).mean_return})
                )
    except filelock.Timeout:
        return None
    return json.loads(score_file.read_text())


def dataset_for(row: Row, out: Path) -> Path:
    teacher, path = next(each for each in ROWS if each.name == row.teacher), out / row.name / "dataset.npz"
    measure(teacher, 0, out, wait=True)
    with filelock.FileLock(path.with_suffix(".lock"), timeout=3600):
        if not path.exists():
            record(out / teacher.name / "seed-0", path, episodes=50, random_fraction=row.random_fraction)
    return path


def rows_matching(patterns: list[str]) -> list[Row]:
    """It fails now, and not hours later, if a row lacks an extra."""
    names = [row.name for row in ROWS]
    for pattern in patterns:
        if not fnmatch.filter(names, pattern):
            raise TroupeError(f"no row matches '{pattern}'.{suggestion(pattern, names)}")
    rows = [row for row in ROWS if any(fnmatch.fnmatch(row.name, pattern) for pattern in patterns)]
    import_extra("matplotlib", "plot", "drawing the curves")
    for env in {row.env for row in rows}:
        EnvironmentSource(env).make(seed=0).close()
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--out", type=Path, default=Path("runs/scores"))
    arguments = parser.parse_args()
    use_one_thread()  # so that a seed's result does not depend on the number of cores
    rows = rows_matching(arguments.patterns)
    for row in rows:
        for seed in range(row.seeds):
            measure(row, seed, arguments.out, wait=False)
    table = []
    for row in rows:
        scores = [measure(row, seed, arguments.out, wait=True) or {} for seed in range(row.seeds)]
        returns = [score["return"] for score in scores]
        label, steps = ", ".join(filter(None, [row.agent, row.variant])), f"{scores[0]['steps'] // 1000:,}k"
        middle, *each = (
            f"{value:,.{2 if abs(value) <= 1 else 0}f}" for value in [statistics.median(returns), *returns]
        )
        table.append([label, row.env, steps, row.target, f"**{middle}**", "; ".join(each)])
    print_table("agent | environment | steps | target | median | each seed", table)
    if online := [arguments.out / row.name for row in rows if not (row.variant or row.teacher)]:
        print("Curves:", plot(online, arguments.out / "curves.png"))


if __name__ == "__main__":
    run_main(main)
