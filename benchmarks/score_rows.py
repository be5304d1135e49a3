"""The rows of the score table."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import optax
from made_data import lake_errands, mountain_car_demonstrations

from troupe.learners import LossInputs

sys.path.append(str(Path(__file__).parents[1] / "examples"))

import bit_flipping

NO_VELOCITY = "troupe/CartPoleNoVelocity-v1"


@dataclass(frozen=True)
class Row:
    agent: str
    env: str
    variant: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    teacher: str | None = None  # the row whose first seed records the dataset
    random_fraction: float = 0.0
    make_data: Callable[[Path], None] | None = None  # in place of a teacher
    start: str | None = None  # the row whose run of the same seed this one goes on from
    data_field: str = "dataset"
    metric: str = "eval_return"
    seeds: int = 5

    @property
    def name(self) -> str:
        task = self.env.rpartition("/")[2].rpartition(":")[2]
        return "-".join(filter(None, [self.agent, task, self.variant.replace(" ", "-")]))


def huber_critic_loss(step: LossInputs, config: Any, networks: Any) -> jax.Array:
    """Stands for a user's own loss."""
    batch = step.batch
    a_t = networks.policy(step.targets["policy"], batch.next_observation)
    q_t = networks.critics(step.targets["critic"], batch.next_observation, a_t).min(axis=0)
    q_tm1 = networks.critics(step.params["critic"], batch.observation, batch.action)
    return optax.huber_loss(q_tm1 - (batch.reward + batch.discount * q_t), delta=5.0).mean()


SUCCESS, LAKE, CAR = "eval_success_rate", "FrozenLake8x8-v1", "MountainCarContinuous-v0"
RECURRENT = ("r2d2", "ppo", "impala", "vmpo")
SHORT = {"steps": 20_000}
BREAKOUT = "gymnax/Breakout-MinAtar"
SPREAD = "jaxmarl/MPE_simple_spread_v3"
ROWS = [
    Row("dqn", "CartPole-v1", seeds=10),
    Row("dqn", "Acrobot-v1"),
    Row("dqn", "LunarLander-v3"),
    Row("ppo", "CartPole-v1", seeds=10),
    Row("ppo", "Pendulum-v1", settings={"steps": 200_000}),
    Row("ppo", "LunarLander-v3"),
    *(Row(agent, "CartPole-v1", "on reverb", {"replay": "reverb"}) for agent in ("dqn", "ppo")),
    *(Row(agent, "Pendulum-v1", settings=SHORT) for agent in ("ddpg", "td3", "sac", "d4pg")),
    Row("mpo", "Pendulum-v1", seeds=3),
    Row("sac", "Acrobot-v1", seeds=3),
    *(
        Row(agent, env, seeds=10 if env == "CartPole-v1" else 5)
        for env in ("CartPole-v1", "Acrobot-v1", "Pendulum-v1")
        for agent in ("impala", "vmpo")
    ),
    Row("bc", "CartPole-v1", teacher="ppo-CartPole-v1"),
    Row("bc", "Pendulum-v1", teacher="td3-Pendulum-v1"),
    Row("bc", "Pendulum-v1", "half random", teacher="td3-Pendulum-v1", random_fraction=0.5),
    Row("crr", "Pendulum-v1", "half random", teacher="td3-Pendulum-v1", random_fraction=0.5),
    Row(
        "cql", "Pendulum-v1", "half random", {"steps": 10_000}, teacher="td3-Pendulum-v1", random_fraction=0.5, seeds=3
    ),
    Row(
        "td3bc",
        "Pendulum-v1",
        "half random",
        {"steps": 10_000},
        teacher="td3-Pendulum-v1",
        random_fraction=0.5,
        seeds=3,
    ),
    Row("iql", "Pendulum-v1", "half random", teacher="td3-Pendulum-v1", random_fraction=0.5, seeds=3),
    Row("iql", "Pendulum-v1", "then online", {"eval_every": 2000}, start="iql-Pendulum-v1-half-random", seeds=3),
    *(Row(agent, "Pendulum-v1", "2 actors", SHORT | {"actors": 2}, seeds=1) for agent in ("ddpg", "td3")),
    *(Row(agent, "Acrobot-v1", "2 actors", {"actors": 2}, seeds=1) for agent in ("impala", "vmpo")),
    Row("dqn", "CartPole-v1", "2 actors", {"actors": 2, "steps": 100_000}),  # unsteady, so on all seeds
    # Twice the batch for each update, so twice the steps.
    Row("ppo", "CartPole-v1", "2 actors", {"actors": 2, "steps": 200_000}, seeds=1),
    Row(
        "td3",
        "Pendulum-v1",
        "2 actors with own loss",
        SHORT | {"actors": 2, "loss": {"critic": huber_critic_loss}},
        seeds=1,
    ),
    *(
        Row(agent, env, variant, {"actors": 2, "replay": "memory"} | lag, seeds=3)
        for agent, variant, lag in (
            ("impala", "2 threads", {}),
            ("dqn", "2 threads", {}),
            ("ppo", "2 threads with lag", {"policy_lag": 1}),
        )
        for env in ("CartPole-v1", "Acrobot-v1")
    ),
    *(Row(agent, NO_VELOCITY) for agent in RECURRENT),
    *(Row(agent, NO_VELOCITY, "no core", {"core": "none"}, seeds=3) for agent in RECURRENT),
    Row("sac", NO_VELOCITY, seeds=3),
    Row("d4pg", "dm_control/cartpole-balance", seeds=1),
    Row("ppo", "playground/CartpoleBalance", seeds=3),
    Row("ppo", "brax/inverted_pendulum", seeds=3),
    Row("simba", "dm_control/cheetah-run", seeds=3),
    Row("ppo", SPREAD, seeds=3),
    Row("ppo", SPREAD, "central value", {"central_value": True}, seeds=3),
    Row("pqn", SPREAD, "with VDN", {"mixer": "vdn"}, seeds=3),
    Row("ppo", "jumanji/LevelBasedForaging-v0", "central value", {"central_value": True}, seeds=3),
    Row("dqn", "bsuite/catch", settings=SHORT, seeds=1),
    *(Row("ppo", env, seeds=3) for env in ("HalfCheetah-v5", "Hopper-v5", "Walker2d-v5")),
    Row("td3", "HalfCheetah-v5", seeds=3),
    *(Row("crossq", env, seeds=3) for env in ("HalfCheetah-v5", "Walker2d-v5")),
    Row("mpo", "dm_control/cartpole-swingup", seeds=3),
    *(Row("ppo", f"gymnax/{game}-MinAtar", seeds=3) for game in ("Breakout", "Asterix", "Freeway", "SpaceInvaders")),
    *(Row(agent, BREAKOUT, seeds=3) for agent in ("pqn", "impala", "vmpo")),
    Row("dqn", BREAKOUT, "as Rainbow", seeds=3),
    Row("dqn", "PongNoFrameskip-v4", "1 actor", {"actors": 1, "env_args": {"screen_size": 44}}, seeds=1),
    *(
        Row(agent, env, variant, settings | {"hindsight": goals}, metric=SUCCESS, seeds=3)
        for agent, env, settings in (
            ("dqn", "bit_flipping:BitFlipping", bit_flipping.SETTINGS),
            ("sac", "FetchReach-v4", {}),
        )
        for variant, goals in (("hindsight", 4), ("no hindsight", 0))
    ),
    Row(
        "dqn",
        "bit_flipping_in_jax:BitFlipping",
        "compiled hindsight",
        bit_flipping.SETTINGS | {"hindsight": 4},
        metric=SUCCESS,
        seeds=3,
    ),
    Row("sac", CAR, "20 demonstrations", make_data=mountain_car_demonstrations, data_field="demonstrations", seeds=3),
    Row("sac", CAR, "alone", seeds=3),
    *(
        Row(agent, LAKE, "short walks", {"env_args": {"is_slippery": False}}, make_data=lake_errands, seeds=3)
        for agent in ("iql", "bc")
    ),
]
