"""What the stored runs in tests/data name, and how their policies are questioned. Those runs depend on all of it."""

import importlib

import gymnasium
import jax
import numpy as np
from gymnasium import spaces
from toys import Cue

from troupe.agents import build
from troupe.experiments import sweep

_STUDY = {"env": "pure_toys:Cue", "hidden_sizes": [4], "num_envs": 4, "sequence_length": 4, "minibatches": 2}
_STUDY |= {"eval_every": 32, "eval_episodes": 2, "keep_checkpoints": 1, "loggers": [], "rerun": False, "quiet": True}
_STUDY |= {"metric": "learner/learning_rate", "learning_rate_schedule": "constant"}


class GatedCue(Cue):
    """`Cue` with a third action, which `info` forbids at every other step. Each step reports a cost."""

    def __init__(self):
        super().__init__()
        self.action_space = spaces.Discrete(3, start=5)

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], self.report()

    def step(self, action):
        assert self.report()["action_mask"][action - 5], "a forbidden action was chosen"
        return *super().step(action)[:4], self.report()

    def report(self):
        return {"action_mask": np.array([1, 1, self.time % 2], np.int8), "cost": 0.5}


class LevelledCue(Cue):
    def set_level(self, level):
        self.level = level


def normalized_cue():
    return gymnasium.wrappers.NormalizeObservation(Cue())


def count_rows(run, row):
    if not run.memory:
        run.call_environments("set_level", 3)
    run.memory["rows"] = run.memory.get("rows", 0) + 1
    run.memory["steps"] = [*run.memory.get("steps", []), row["steps"]]
    return {"rows": run.memory["rows"]}


def parts_of_a_loop():
    settings = {"hidden_sizes": [4], "batch_size": 16, "min_replay_size": 32, "updates_per_call": 8}
    settings |= {"normalize_observations": False, "normalize_rewards": False, "dueling": False}  # as the changelog says
    parts = build("dqn", Cue(), steps=200, samples_per_insert=8, **settings)
    table = parts.table()
    learner = parts.learner(table)
    return table, learner, parts.actor(variables=learner, table=table)


def drive(learner, actor, steps):
    env = Cue()
    observation, _ = env.reset(seed=0)
    for _ in range(steps):
        observation, reward, terminated, truncated, _ = env.step(actor.select_action(observation))
        actor.observe(observation, reward, terminated, truncated)
        if terminated or truncated:
            observation, _ = env.reset()
        while learner.can_step():
            learner.step()


def state_of(table, learner, actor):
    weights = sum(float(abs(leaf).sum()) for leaf in jax.tree.leaves(learner.params()["q"]))
    return {"items": table.size(), "updates": learner.steps, "weights": weights, "steps": actor.env_steps}


def questions(space, count=4):
    """Observations that are the same with every version of gymnasium and NumPy."""
    random = np.random.RandomState(0)

    def draw(part):
        if isinstance(part, spaces.Dict):
            return {name: draw(each) for name, each in sorted(part.items())}
        low, high = (0, 255) if part.dtype == np.uint8 else (-1, 1)
        return random.uniform(low, high, part.shape).astype(part.dtype)

    return [draw(space) for _ in range(count)]


def observation_space(config):
    """Of the run with these settings."""
    if config["env"] == "gymnax/CartPole-v1":
        return spaces.Box(-1, 1, (4,))
    if config["env"] == "samples:normalized_cue":
        return Cue.observation_space
    module, name = config["env"].split(":")
    return getattr(importlib.import_module(module), name)(**config["env_args"]).observation_space


def answers(policy, config):
    """The policy's actions, and the numbers behind them. It keeps its state from one question to the next."""
    calls = {"action": policy}
    if config["agent"] in ("dqn", "r2d2", "pqn"):
        calls["action_values"] = policy.action_values
    if config["agent"] in ("ppo", "impala", "vmpo"):
        calls["value"] = policy.value
    info = [{"action_mask": np.array([0, 1, 1], np.int8)}] if config["env"] == "samples:GatedCue" else []
    found = {name: [] for name in calls}
    for observation in questions(observation_space(config)):
        for name, call in reversed(calls.items()):
            found[name].append(np.asarray(call(observation, *info)).tolist())
    return found


def weights(policy):
    """A sum that changes with any weight, and with their order. In a game, for each agent that has learned."""
    if hasattr(policy, "agents"):
        return [weights(policy[agent]) for agent in policy.agents]
    flat = np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(policy.params())])
    return float(flat @ np.linspace(1, 2, flat.size))


def pruned_sweep():
    from optuna.pruners import ThresholdPruner

    search = {"learning_rate": [1e-4, 1e-2]}
    return sweep("ppo", out="pruned", steps=64, seeds=1, search=search, pruner=ThresholdPruner(lower=1e-3), **_STUDY)


def population(steps):
    return sweep("ppo", out="population", steps=steps, population=2, search={"learning_rate": "1e-4..1e-2"}, **_STUDY)
