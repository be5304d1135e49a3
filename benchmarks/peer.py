"""Run one workload in Stable-Baselines3 or SBX, and print its figures as JSON. speed.py calls this.

It runs in the peers' own environment, so it cannot import Troupe: `peer.py sb3|sbx THREADS CONFIG_AS_JSON`.
"""

import importlib
import json
import sys
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
from peer_environments import make_environments, use_threads
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecNormalize


def schedule(peak: float, decays: bool) -> float | Callable[[float], float]:
    return (lambda remaining: peak * remaining) if decays else peak


def policy_arguments(config: SimpleNamespace, peer: str, has_pixels: bool) -> dict[str, Any]:
    if peer == "sb3":  # its image torso includes the dense layer
        adam = {"fused": True, "eps": config.optimizer_epsilon}
        return {"net_arch": [] if has_pixels else config.hidden_sizes, "optimizer_kwargs": adam}
    if config.agent != "dqn":
        return {"net_arch": config.hidden_sizes}
    import optax

    def clipping_adam(learning_rate: float) -> Any:
        adam = optax.adam(learning_rate, eps=config.optimizer_epsilon)
        return optax.chain(optax.clip_by_global_norm(config.max_gradient_norm), adam)

    return {"net_arch": config.hidden_sizes, "optimizer_class": clipping_adam}


def arguments_of(config: SimpleNamespace, peer: str, action_shape: tuple[int, ...]) -> dict[str, Any]:
    shared = {
        "learning_rate": schedule(config.learning_rate, config.learning_rate_schedule == "linear"),
        "gamma": config.discount,
        "seed": config.seed,
    }
    if config.agent == "ppo":
        return shared | {
            "n_steps": config.sequence_length,
            "n_epochs": config.epochs,
            "batch_size": config.num_envs * config.sequence_length // config.minibatches,
            "gae_lambda": config.gae_lambda,
            "clip_range": schedule(config.clip_range, config.decay_clip_range),
            "ent_coef": config.entropy_cost,
        }
    steps_per_call = int(config.updates_per_call * config.batch_size / config.samples_per_insert)
    shared |= {
        "batch_size": config.batch_size,
        "buffer_size": config.replay_size,
        "learning_starts": config.min_replay_size,
        "train_freq": steps_per_call // config.num_envs,
        "gradient_steps": config.updates_per_call,
    }
    if config.agent == "td3":
        # SBX blends its targets at every update, and the others at the policy's.
        tau = 1 - (1 - config.target_rate) ** (1 / config.policy_delay) if peer == "sbx" else config.target_rate
        noise = NormalActionNoise(np.zeros(action_shape), np.full(action_shape, config.exploration_noise))
        return shared | {"tau": tau, "policy_delay": config.policy_delay, "action_noise": noise}
    shared |= {
        "target_update_interval": steps_per_call * config.target_period // config.updates_per_call,
        "exploration_fraction": config.exploration_fraction,
        "exploration_final_eps": config.epsilon_end,
    }
    return shared | ({"max_grad_norm": config.max_gradient_norm} if peer == "sb3" else {})


def count_parameters(policy: Any, peer: str) -> int:
    """Of the trained networks, without their targets."""
    if peer == "sb3":
        return sum(weights.numel() for name, weights in policy.named_parameters() if "target" not in name)
    states = [state for name, state in vars(policy).items() if name.endswith("_state")]
    return sum(leaf.size for state in states for leaf in sys.modules["jax"].tree.leaves(state.params))


def final_return(model: Any, config: SimpleNamespace) -> float | None:
    if not config.eval_episodes:
        return None
    # Its environments are seeded s, s + 1, ..., so each run needs a stretch of its own.
    env = make_environments(config.env, config.eval_episodes, seed=10_000 + config.seed * config.eval_episodes)
    if config.normalize_observations:
        env = VecNormalize(env, training=False, norm_reward=False)
        env.obs_rms = model.get_vec_normalize_env().obs_rms
    return float(evaluate_policy(model, env, config.eval_episodes, warn=False)[0])


def main(peer: str, threads: int, config: SimpleNamespace) -> None:
    use_threads(peer, threads)
    library = importlib.import_module({"sb3": "stable_baselines3", "sbx": "sbx"}[peer])
    importlib.import_module("torch._dynamo" if peer == "sb3" else "jax")  # imports are not timed, and Adam needs it
    started, has_pixels = time.monotonic(), config.env.startswith("ALE/")
    env = make_environments(config.env, config.num_envs, config.seed)
    if config.normalize_observations:
        env = VecNormalize(env, gamma=config.discount, norm_reward=config.normalize_rewards)
    model = getattr(library, config.agent.upper())(
        "CnnPolicy" if has_pixels else "MlpPolicy",
        env,
        policy_kwargs=policy_arguments(config, peer, has_pixels),
        **arguments_of(config, peer, env.action_space.shape),
    )
    if has_pixels and peer == "sb3":  # PyTorch's convolutions are faster in this layout
        model.policy.to(memory_format=sys.modules["torch"].channels_last)
    times = [(time.monotonic(), 0)]

    def note_time(*_: Any) -> bool:
        times.append((time.monotonic(), model.num_timesteps))
        return True

    model.learn(config.steps, callback=note_time if has_pixels else None)
    halfway, steps_by_then = next((each for each in times if each[1] > config.steps // 2), times[0])
    figures = {
        "train_seconds": time.monotonic() - started,
        "later_steps_per_second": (model.num_timesteps - steps_by_then) / (time.monotonic() - halfway),
        "env_steps": model.num_timesteps,
        "learner_steps": model._n_updates * getattr(config, "minibatches", 1),  # their PPO counts epochs
        "parameters": count_parameters(model.policy, peer),
        "eval_return": final_return(model, config),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), SimpleNamespace(**json.loads(sys.argv[3])))
