"""Run one workload in RLtools, and print its figures as JSON. small_networks.py calls this.

It runs in the peers' own environment, so it cannot import Troupe: `rltools_peer.py CONFIG_AS_JSON`.
"""

import json
import sys
import time
from types import SimpleNamespace
from typing import Any

import gymnasium
import numpy as np
import rltools


class Scaled:
    """Takes RLtools' actions, which lie in [-1, 1]. gymnasium's `RescaleAction` would cost it more."""

    def __init__(self, name: str, seed: int) -> None:
        self._env = env = gymnasium.make(name, disable_env_checker=True)
        self.observation_space, self.spec, self.reset = env.observation_space, env.spec, env.reset
        self.action_space, self._scale = gymnasium.spaces.Box(-1, 1, env.action_space.shape), env.action_space.high
        env.reset(seed=seed)

    def step(self, action: Any) -> Any:
        return self._env.step(self._scale * action)


def build(config: SimpleNamespace) -> Any:
    """Compiles the trainer for these settings, or finds it in RLtools' cache."""
    seeds = iter(range(config.seed * 10_000, (config.seed + 1) * 10_000))
    (width,), depth = set(config.hidden_sizes), len(config.hidden_sizes) + 1
    shared = {
        "env_factory": lambda: Scaled(config.env, next(seeds)),
        "interface_name": f"{config.num_envs}_{config.steps}",
        "enable_evaluation": False,
        "GAMMA": config.discount,
        "OPTIMIZER_ALPHA": config.learning_rate,
        "N_ENVIRONMENTS": config.num_envs,
        "EPISODE_STEP_LIMIT": gymnasium.spec(config.env).max_episode_steps,
        **dict.fromkeys(("ACTOR_HIDDEN_DIM", "CRITIC_HIDDEN_DIM"), width),
        **dict.fromkeys(("ACTOR_NUM_LAYERS", "CRITIC_NUM_LAYERS"), depth),
    }
    if config.agent == "sac":
        sizes = dict.fromkeys(("ACTOR_BATCH_SIZE", "CRITIC_BATCH_SIZE"), config.batch_size)
        return rltools.SAC(**shared, **sizes, STEP_LIMIT=config.steps, N_WARMUP_STEPS=config.min_replay_size)
    return rltools.PPO(
        **shared,
        TOTAL_STEP_LIMIT=config.steps,
        ON_POLICY_RUNNER_STEPS_PER_ENV=config.sequence_length,
        BATCH_SIZE=config.num_envs * config.sequence_length // config.minibatches,
        N_EPOCHS=config.epochs,
        LAMBDA=config.gae_lambda,
        EPSILON_CLIP=config.clip_range,
        INITIAL_ACTION_STD=config.initial_scale,
        ACTION_ENTROPY_COEFFICIENT=config.entropy_cost,
    )


def final_return(state: Any, config: SimpleNamespace) -> float:
    env, total = Scaled(config.env, 10**9 + config.seed), 0.0
    for _ in range(config.eval_episodes):
        (observation, _), has_ended = env.reset(), False
        while not has_ended:
            observation, reward, terminated, truncated, _ = env.step(np.clip(state.action(observation), -1, 1))
            total, has_ended = total + reward, terminated or truncated
    return total / config.eval_episodes


def main(config: SimpleNamespace) -> None:
    trainer = build(config)
    started = time.monotonic()
    state = trainer.State(config.seed)
    while not state.step():
        pass
    figures = {"train_seconds": time.monotonic() - started, "eval_return": final_return(state, config)}
    print(json.dumps(figures))


if __name__ == "__main__":
    main(SimpleNamespace(**json.loads(sys.argv[1])))
