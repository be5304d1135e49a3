"""A graph network on padded graphs of 3 to 8 nodes: choose the node whose neighbours are worth most.

The agent is DQN with another network. `action_mask` marks the real nodes, so padding is never chosen.
"""

import dataclasses
from typing import Any

import gymnasium
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

from troupe.agents import Agent
from troupe.agents.dqn import DQNConfig, DQNNetworks, make_dqn
from troupe.environments import EnvironmentSpec
from troupe.experiments import Result, train
from troupe.learners import Group
from troupe.networks import Network, mask_actions

NODES = 8


class BestNeighbours(gymnasium.Env):
    """One choice an episode. The reward is how far it falls short of the best, so 0 is perfect."""

    observation_space = Dict(
        worth=Box(-1.0, 1.0, (NODES,)), edges=MultiBinary([NODES, NODES]), action_mask=MultiBinary(NODES)
    )
    action_space = Discrete(NODES)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        real = np.arange(NODES) < self.np_random.integers(3, NODES + 1)
        edges = np.triu(self.np_random.random((NODES, NODES)) < 0.4, 1) & real & real[:, None]
        self.graph = {"worth": self.np_random.uniform(-1, 1, NODES), "edges": edges | edges.T, "action_mask": real}
        return self.graph, {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict]:
        scores = self.graph["edges"] @ self.graph["worth"]
        return self.graph, float(scores[action] - scores[self.graph["action_mask"]].max()), True, False, {}


def make_graph_agent(config: DQNConfig, spec: EnvironmentSpec) -> Agent:
    def q(graph: Any) -> jax.Array:
        real, nodes = graph["action_mask"][..., None] > 0, graph["worth"][..., None]
        for width in config.hidden_sizes:
            messages = graph["edges"].astype(jnp.float32) @ jnp.where(real, nodes, 0.0)
            nodes = jax.nn.relu(hk.Linear(width)(jnp.concatenate([nodes, messages], axis=-1)))
        whole_graph = jnp.where(real, nodes, 0.0).max(axis=1)
        return mask_actions(hk.Linear(1)(nodes)[..., 0] + hk.Linear(1)(whole_graph), graph, spec)

    network = Network(q, spec.blank_observation(1))
    return dataclasses.replace(
        make_dqn(config, spec), networks=DQNNetworks(network), groups={"q": Group(network.init, target=True)}
    )


def main(steps: int = 3000) -> Result:
    settings = {
        "hidden_sizes": (16,),
        "num_envs": 8,
        "min_replay_size": 200,
        "learning_rate": 5e-3,
        "eval_episodes": 100,
    }
    return train(make_graph_agent, BestNeighbours, steps=steps, **settings)


if __name__ == "__main__":
    print(main())
