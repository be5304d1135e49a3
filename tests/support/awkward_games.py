"""Games that wait, pay late or bend PettingZoo's interface, and agents that a mixer would change."""

import dataclasses

import games
import jax.numpy as jnp
import pettingzoo
from gymnasium import spaces

from troupe.agents.dqn import DQNConfig, make_dqn
from troupe.agents.pqn import PQNConfig, make_pqn
from troupe.environments import PureStep
from troupe.learners import Loss, Prepared

NAMES = ("baker", "till")


class Baker:
    """The baker sells flour for 2 (action 0), or bakes and is paid 8 while it waits. It acts again at time 3.

    The till acts at every step, unless it `waits` along with the baker. It may end at the first step, and then
    it either `leaves`, or `stays` in a game in which the baker never waits.
    """

    observation_spaces = dict.fromkeys(NAMES, spaces.Discrete(10))
    action_spaces = dict.fromkeys(NAMES, spaces.Discrete(2))

    def __init__(self, till="acts"):
        self.till = till

    def reset(self, key):
        return (jnp.int32(0), jnp.int32(0)), dict.fromkeys(NAMES, jnp.int32(0))

    def acting(self, state):
        baker = (state[0] == 0) | (state[0] == 3) | (self.till == "stays")
        return {"baker": baker, "till": {"waits": baker, "leaves": state[0] == 0}.get(self.till, True)}

    def step(self, key, state, actions):
        time, bakes = state
        bakes = jnp.where(time == 0, actions["baker"], bakes).astype(jnp.int32)
        pay = {"baker": jnp.where(bakes, 8.0 * (time == 1), 2.0 * (time == 0)), "till": 0.0}
        ended = {"baker": time == 3, "till": time == (0 if self.till in ("leaves", "stays") else 3)}
        seen = dict.fromkeys(NAMES, time + 1 + 5 * bakes)
        return (time + 1, bakes), PureStep(seen, pay, ended, False, {"cost": 1.0})


class _Pair:
    possible_agents, metadata = NAMES, {}

    def observation_space(self, agent):
        return spaces.Discrete(10)

    def action_space(self, agent):
        return spaces.Discrete(2)


class ParallelBaker(_Pair, pettingzoo.ParallelEnv):
    """`Baker` for PettingZoo: the baker leaves `agents` while it waits, and observes nothing then."""

    def __init__(self, max_cycles=99):
        self.max_cycles = max_cycles

    def reset(self, seed=None, options=None):
        self.agents, self.time, self.bakes = list(NAMES), 0, 0
        return dict.fromkeys(NAMES, 0), {name: {} for name in NAMES}

    def step(self, actions):
        assert list(actions) == self.agents
        self.bakes = int(actions["baker"]) if self.time == 0 else self.bakes
        pay = {"baker": 8.0 * (self.time == 1) if self.bakes else 2.0 * (self.time == 0), "till": 0.0}
        self.time += 1
        self.agents = list(NAMES) if self.time == 3 else ["till"]
        seen = dict.fromkeys({*self.agents, *actions}, self.time + 5 * self.bakes)
        terminations, truncations = (dict.fromkeys(actions, self.time == end) for end in (4, self.max_cycles))
        self.agents = [] if self.time in (4, self.max_cycles) else self.agents
        return seen, pay, terminations, truncations, {name: {} for name in seen}


class Faulty(_Pair, pettingzoo.ParallelEnv):
    """A game of one step, in which the given values replace those that it should report."""

    def __init__(self, staying=(), **replaced):
        self.staying, self.replaced = list(staying), replaced

    def reset(self, seed=None, options=None):
        self.agents = list(NAMES)
        return dict.fromkeys(NAMES, 0), {name: {} for name in NAMES}

    def step(self, actions):
        self.agents = self.staying
        right = {"observations": 1, "rewards": 1.0, "terminations": True, "truncations": False, "infos": {}}
        return tuple(self.replaced.get(part, dict.fromkeys(NAMES, value)) for part, value in right.items())


class Tips(_Pair, pettingzoo.AECEnv):
    """Two players make four moves in turn. Each move pays the mover 1 and the other 10.

    It pays `through` rewards, last, or both. With "stale" it never clears what `last()` has paid.
    """

    def __init__(self, through):
        self.through = through

    def observe(self, agent):
        return self.time

    def reset(self, seed=None, options=None):
        self.agents, self.time, self.agent_selection = list(NAMES), 0, NAMES[0]
        self.rewards, self._cumulative_rewards = dict.fromkeys(NAMES, 0), dict.fromkeys(NAMES, 0)
        self.terminations, self.truncations = dict.fromkeys(NAMES, False), dict.fromkeys(NAMES, False)
        self.infos = {name: {} for name in NAMES}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            self._was_dead_step(action)
            return
        self.time += 1
        self.agent_selection = NAMES[self.time % 2]
        self.rewards = {mover: 1, self.agent_selection: 10}
        if self.through != "stale":
            self._cumulative_rewards[mover] = 0
        if self.through != "rewards":
            self._accumulate_rewards()
        if self.through == "last":
            self._clear_rewards()
        self.terminations = dict.fromkeys(NAMES, self.time == 4)


class LatePay:
    """It pays nothing until its 120th step, and then `pay` to its two agents, who may take turns."""

    observation_spaces = dict.fromkeys(("a_0", "a_1"), spaces.Discrete(2))
    action_spaces = observation_spaces

    def __init__(self, pay, takes_turns=False):
        self.pay, self.takes_turns = pay, takes_turns

    def reset(self, key):
        return 0, dict.fromkeys(self.action_spaces, jnp.int32(0))

    def acting(self, time):
        return {"a_0": time % 2 == 0, "a_1": time % 2 == 1} if self.takes_turns else {"a_0": True, "a_1": True}

    def step(self, key, time, actions):
        pay = {agent: each * (time == 119) for agent, each in zip(self.action_spaces, self.pay, strict=True)}
        return time + 1, PureStep(dict.fromkeys(pay, time % 2), pay, time == 119, False)


class ParallelLatePay(Faulty):
    """It pays nothing until its 120th step, and then pays its agents differently."""

    def reset(self, seed=None, options=None):
        self.time = 0
        return super().reset(seed)

    def step(self, actions):
        self.time += 1
        is_over = self.time == 120
        self.staying = [] if is_over else list(NAMES)
        self.replaced = {"rewards": {"baker": is_over, "till": 0}, "terminations": dict.fromkeys(NAMES, is_over)}
        return super().step(actions)


class Countdown(games.Nim):
    """Each move takes one of five sticks, whatever the action. So the first player wins, with the fifth move."""

    def reset(self, key):
        return (jnp.int32(5), False), dict.fromkeys(self.action_spaces, jnp.int32(5))

    def step(self, key, state, actions):
        return super().step(key, state, dict.fromkeys(actions, 0))


def _with_loss(agent):
    objective = dataclasses.replace(agent.objectives["q"], loss=lambda step, config, networks: Loss(0.0))
    return dataclasses.replace(agent, objectives={"q": objective})


def dqn_with_a_loss(config: DQNConfig, spec):
    return _with_loss(make_dqn(config, spec))


def dqn_with_a_prepare_step(config: DQNConfig, spec):
    return make_dqn(config, spec).extend(prepare=lambda step, config, networks: Prepared(step.batch))


def pqn_with_a_prepare_step(config: PQNConfig, spec):
    return make_pqn(config, spec).extend(prepare=lambda step, config, networks: Prepared(step.batch))


def plain_dqn(config: DQNConfig, spec):
    return make_dqn(config, spec)
