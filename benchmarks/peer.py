"""Run one workload in Stable-Baselines3 or SBX, and print its figures as JSON. speed.py calls this.

It runs in the peers' own environment, so it cannot import Troupe: `peer.py sb3|sbx CONFIG_AS_JSON`.
"""

import importlib
import json
import sys
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecNormalize


def schedule(peak: float, decays: bool) -> float | Callable[[float], float]:
    return (lambda remaining: peak * remaining) if decays else peak


def arguments_of(config: SimpleNamespace, peer: str, action_shape: tuple[int, ...]) -> dict[str, Any]:
    shared = {
        "learning_rate": schedule(config.learning_rate, config.learning_rate_schedule == "linear"),
        "gamma": config.discount,
        "policy_kwargs": {"net_arch": config.hidden_sizes},
        "seed": config.seed,
    }
    if config.agent == "ppo":
        return shared | {
            "n_steps": config.sequence_length,
            "n_epochs": config.epochs,
            "batch_size": config.num_envs * config.sequence_length // config.minibatches,
            "gae_lambda": config.gae_lambda,
            "clip_range": schedule(config.clip_range, config.decay_clip_range),
        }
    shared |= {"batch_size": config.batch_size, "buffer_size": config.replay_size}
    if config.agent == "td3":
        return shared | {
            "learning_starts": config.min_replay_size,
            "tau": config.target_rate,
            "policy_delay": config.policy_delay,
            "action_noise": NormalActionNoise(np.zeros(action_shape), np.full(action_shape, config.exploration_noise)),
        }
    steps_per_call = int(config.updates_per_call * config.batch_size / config.samples_per_insert)
    shared |= {
        "learning_starts": config.min_replay_size,
        "train_freq": steps_per_call,
        "gradient_steps": config.updates_per_call,
        "target_update_interval": steps_per_call * config.target_period // config.updates_per_call,
        "exploration_fraction": config.exploration_fraction,
        "exploration_final_eps": config.epsilon_end,
    }
    return shared | ({"max_grad_norm": config.max_gradient_norm} if peer == "sb3" else {})  # SBX cannot clip


def count_parameters(policy: Any, peer: str) -> int:
    """Of the trained networks, without their targets."""
    if peer == "sb3":
        return sum(weights.numel() for name, weights in policy.named_parameters() if "target" not in name)
    states = [state for name, state in vars(policy).items() if name.endswith("_state")]
    return sum(leaf.size for state in states for leaf in sys.modules["jax"].tree.leaves(state.params))


def main(peer: str, config: SimpleNamespace) -> None:
    library = importlib.import_module({"sb3": "stable_baselines3", "sbx": "sbx"}[peer])
    env = make_vec_env(config.env, config.num_envs, seed=config.seed)
    if normalizes := getattr(config, "normalize_observations", False):
        env = VecNormalize(env, gamma=config.discount, norm_reward=config.normalize_rewards)
    model = getattr(library, config.agent.upper())(
        "MlpPolicy", env, **arguments_of(config, peer, env.action_space.shape)
    )
    started = time.monotonic()
    model.learn(config.steps)
    seconds = time.monotonic() - started

    # Its environments are seeded s, s + 1, ..., so each run needs a stretch of its own.
    test_env = make_vec_env(config.env, config.eval_episodes, seed=1000 + config.seed * config.eval_episodes)
    if normalizes:
        test_env = VecNormalize(test_env, training=False, norm_reward=False)
        test_env.obs_rms = env.obs_rms
    figures = {
        "train_seconds": seconds,
        "env_steps": model.num_timesteps,
        "learner_steps": model._n_updates * getattr(config, "minibatches", 1),  # their PPO counts epochs
        "parameters": count_parameters(model.policy, peer),
        "eval_return": float(evaluate_policy(model, test_env, config.eval_episodes)[0]),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main(sys.argv[1], SimpleNamespace(**json.loads(sys.argv[2])))
