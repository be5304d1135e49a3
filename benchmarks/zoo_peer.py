"""Train a peer with RL Baselines3 Zoo's settings until it reaches a score. time_to_score.py calls this.

It runs in the peers' own environment, so it cannot import Troupe: `zoo_peer.py sb3|sbx THREADS TASK_AS_JSON`.
"""

import importlib
import importlib.util
import json
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import yaml
from peer_environments import make_environments, use_threads
from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold


def zoo_settings(agent: str, env: str) -> dict[str, Any]:
    """Read without importing the Zoo, which would add seconds to the peer's time."""
    folder = Path(importlib.util.find_spec("rl_zoo3").origin).parent
    tuned = yaml.safe_load((folder / "hyperparams" / f"{agent}.yml").read_text())
    settings = tuned.get(env) or tuned[env.replace("-v5", "-v4")]
    # The Zoo writes these as Python, as in "dict(net_arch=[256, 256])".
    return settings | {"policy_kwargs": eval(settings.get("policy_kwargs", "{}"), {"__builtins__": {"dict": dict}})}


def main(peer: str, threads: int, task: SimpleNamespace) -> None:
    use_threads(peer, threads)
    library = importlib.import_module({"sb3": "stable_baselines3", "sbx": "sbx"}[peer])
    settings = zoo_settings(task.agent, task.env)
    count, steps = settings.pop("n_envs", 1), int(settings.pop("n_timesteps"))
    if peer == "sb3":
        settings["policy_kwargs"]["optimizer_kwargs"] = {"fused": True} | ({"eps": 1e-5} if task.agent == "ppo" else {})
    env = make_environments(task.env, count, task.seed * count)
    model = getattr(library, task.agent.upper())(env=env, seed=task.seed * count, **settings)
    evaluation = EvalCallback(
        make_environments(task.env, task.episodes, seed=10_000 + task.seed * task.episodes),
        callback_on_new_best=StopTrainingOnRewardThreshold(task.score),
        n_eval_episodes=task.episodes,
        eval_freq=task.eval_every // count,
        warn=False,
    )
    model.learn(steps, evaluation)
    print(json.dumps({"env_steps": model.num_timesteps, "reached_target": evaluation.best_mean_reward >= task.score}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), SimpleNamespace(**json.loads(sys.argv[3])))
