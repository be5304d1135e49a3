"""Games whose right answers are known, each for PettingZoo and in JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pettingzoo
from gymnasium import spaces
from toys import box

from troupe.environments import PureStep
from troupe.learners import Loss

AGENTS, EPISODES, LONGEST = ("a_0", "a_1", "a_2"), 16, 9
ALIVE, TERMINATED, TRUNCATED = 0, 1, 2


@functools.cache
def script(seed, takes_turns):
    """Random episodes that no action changes: who acts, is paid and ends at each step, as [episode, time, agent].

    Agents join late and leave early, and in turns one often moves twice in a row.
    """
    random, shape = np.random.default_rng([seed, takes_turns]), (EPISODES, LONGEST + 1, len(AGENTS))
    acts, present, endings = np.zeros(shape, bool), np.zeros(shape, bool), np.zeros(shape, int)
    for episode in range(EPISODES):
        length = random.integers(1, LONGEST + 1)
        joins, leaves = np.sort(random.integers(length, size=(2, len(AGENTS))), axis=0)
        stays = random.integers(len(AGENTS))
        joins[stays], leaves[stays] = 0, length - 1
        for agent in range(len(AGENTS)):
            present[episode, joins[agent] : leaves[agent] + 1, agent] = True
            endings[episode, leaves[agent], agent] = random.choice([TERMINATED, TRUNCATED])
        for time in range(length):
            here = np.flatnonzero(present[episode, time])
            acts[episode, time, random.choice(here) if takes_turns else here] = True
    return acts, present, random.integers(1, 10, shape) * present, endings


def steps_in(seed, takes_turns, episode, agent):
    """The plain reference: (time, reward, discount, first, last, next time) of each of an agent's steps."""
    acts, _, rewards, endings = (each[episode, :, agent] for each in script(seed, takes_turns))
    moves, end = np.flatnonzero(acts).tolist(), int(np.flatnonzero(endings)[0]) + 1
    return [
        (
            time,
            rewards[time:until].sum(),
            float(until < end or endings[end - 1] == TRUNCATED),
            time == moves[0],
            until == end,
            until,
        )
        for time, until in zip(moves, [*moves[1:], end], strict=False)
    ]


class _Scripted:
    """An agent observes the episode, the time and itself."""

    possible_agents, metadata, takes_turns = AGENTS, {}, False

    def __init__(self, script_seed=0):
        self.acts, self.present, self.pay, self.endings = script(script_seed, self.takes_turns)

    def observation_space(self, agent):
        return box(3, low=0, high=99)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return np.array([self.episode, self.time, AGENTS.index(agent)], np.float32)

    def begin(self, seed):
        self.episode, self.time = np.random.default_rng(seed).integers(EPISODES), 0
        self.agents = self.named(self.present)

    def named(self, flags):
        return [agent for agent, flag in zip(AGENTS, flags[self.episode, self.time], strict=True) if flag]

    def advance(self):
        """The rewards, terminations and truncations of those that were there."""
        rewards, endings = (
            dict(zip(AGENTS, each[self.episode, self.time], strict=True)) for each in (self.pay, self.endings)
        )
        were = self.named(self.present)
        self.time += 1
        agents = list(dict.fromkeys(were + self.named(self.present)))
        flags = ({agent: endings[agent] == kind for agent in agents} for kind in (TERMINATED, TRUNCATED))
        return agents, {agent: rewards[agent] for agent in agents}, *flags


class Parallel(_Scripted, pettingzoo.ParallelEnv):
    def reset(self, seed=None, options=None):
        self.begin(seed)
        return {agent: self.observe(agent) for agent in self.agents}, {agent: {} for agent in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents
        agents, *outcome = self.advance()
        self.agents = self.named(self.present)
        return {agent: self.observe(agent) for agent in agents}, *outcome, {agent: {} for agent in agents}


class Turns(_Scripted, pettingzoo.AECEnv):
    takes_turns = True

    def reset(self, seed=None, options=None):
        self.begin(seed)
        self.rewards, self.terminations, self.truncations = (dict.fromkeys(self.agents, 0) for _ in range(3))
        self.select()

    def step(self, action):
        if self.terminations[self.agent_selection] or self.truncations[self.agent_selection]:
            assert action is None
            self.agents.remove(self.agent_selection)
            self.rewards = dict.fromkeys(self.agents, 0)
        else:
            assert action in (0, 1)
            self.agents, self.rewards, self.terminations, self.truncations = self.advance()
        self.select()

    def select(self):
        self.infos = {agent: {} for agent in self.agents}
        ended = [agent for agent in self.agents if self.terminations[agent] or self.truncations[agent]]
        self.agent_selection = next(iter(ended + self.named(self.acts)), None)


class PureParallel:
    observation_spaces, action_spaces = (
        dict.fromkeys(AGENTS, box(3, low=0, high=99)),
        dict.fromkeys(AGENTS, spaces.Discrete(2)),
    )
    takes_turns = False

    def __init__(self, script_seed=0):
        self.acts, _, self.pay, self.endings = map(jnp.asarray, script(script_seed, self.takes_turns))

    def reset(self, key):
        state = jax.random.randint(key, (), 0, EPISODES), 0
        return state, self.observe(state)

    def step(self, key, state, actions):
        following, endings = (state[0], state[1] + 1), self.endings[state]
        outcome = map(by_agent, (self.pay[state], endings == TERMINATED, endings == TRUNCATED))
        return following, PureStep(self.observe(following), *outcome)

    def acting(self, state):
        return by_agent(self.acts[state])

    def observe(self, state):
        return {agent: jnp.array([*state, place], jnp.float32) for place, agent in enumerate(AGENTS)}


class PureTurns(PureParallel):
    takes_turns = True


def by_agent(values):
    return dict(zip(AGENTS, values, strict=True))


def checked_loss(step, config, networks, original, takes_turns=False):
    """The agent's own, with the share of its rows that are not steps of script 0."""
    table = np.full((EPISODES, LONGEST, len(AGENTS), 3), -1.0)
    for episode, agent in np.ndindex(EPISODES, len(AGENTS)):
        for time, reward, discount, _, _, until in steps_in(0, takes_turns, episode, agent):
            table[episode, time, agent] = reward, discount, until
    batch = step.batch
    expected = jnp.asarray(table)[tuple(jnp.moveaxis(batch.observation[..., :3].astype(int), -1, 0))]
    found = jnp.stack([batch.reward, batch.discount > 0, batch.next_observation[..., 1]], axis=-1)
    return original(step, config, networks) + Loss(0.0, {"false_share": (expected != found).any(axis=-1).mean()})


class Signal:
    """The speaker sees a cue, and the listener only what the speaker last said. Both are paid for its second guess."""

    observation_spaces = {"speaker": box(1), "listener": box(2)}

    def __init__(self, continuous=False):
        self.continuous = continuous
        self.action_spaces = dict.fromkeys(self.observation_spaces, box(1) if continuous else spaces.Discrete(2))

    def reset(self, key):
        cue = jax.random.rademacher(key, (1,), jnp.float32)
        return (0, cue), {"speaker": cue, "listener": jnp.zeros(2)}

    def step(self, key, state, actions):
        (time, cue), said, guess = state, *(self.signed(actions[name]) for name in ("speaker", "listener"))
        seen = {"speaker": cue, "listener": jnp.stack([said, 1.0])}
        return (time + 1, cue), PureStep(seen, (time == 1) * (1 + guess * cue[0]) / 2, time == 1, False)

    def signed(self, action):
        return action[0] if self.continuous else 2.0 * action - 1


def honest_speaker(key, observation):
    return (observation[0] > 0).astype(int)


class Roles:
    """For four steps, two agents see one cue. The first is paid for matching it, and the second for the opposite."""

    observation_spaces = dict.fromkeys(("agent_0", "agent_1"), box(1))

    def __init__(self, continuous=False, shared=False, hidden=False):
        self.continuous, self.shared, self.hidden = continuous, shared, hidden
        self.action_spaces = dict.fromkeys(self.observation_spaces, box(1) if continuous else spaces.Discrete(2))

    def reset(self, key, time=0):
        cue = jax.random.rademacher(key, (1,), jnp.float32)
        return (time, cue), dict.fromkeys(self.observation_spaces, cue)

    def step(self, key, state, actions):
        (time, cue), (following, seen) = state, self.reset(key, state[0] + 1)
        if self.hidden:  # the first cue stays, and is not shown again
            following, seen = (time + 1, cue), dict.fromkeys(seen, 0 * cue)
        pay = {
            name: (1 + sign * cue[0] * Signal.signed(self, actions[name])) / 2
            for name, sign in zip(seen, (1, -1), strict=True)
        }
        return following, PureStep(seen, sum(pay.values()) / 2 if self.shared else pay, False, time == 3)

    def world_state(self, state):
        return jnp.array([state[0], state[1][0]])


class Alone:
    """`pure_toys.Cue` or another, as a game for one."""

    def __init__(self, continuous=False):
        from pure_toys import Cue

        self.env = Cue(continuous)
        self.observation_spaces, self.action_spaces = (
            {"one": self.env.observation_space},
            {"one": self.env.action_space},
        )

    def reset(self, key):
        state, observation = self.env.reset(key)
        return state, {"one": observation}

    def step(self, key, state, actions):
        state, step = self.env.step(key, state, actions["one"])
        return state, step._replace(observation={"one": step.observation})


class Nim:
    """Take one or two of up to seven sticks, and win by taking the last. Whoever faces 3 or 6 loses to good play."""

    takes_turns = True
    observation_spaces, action_spaces = (dict.fromkeys(("first", "second"), spaces.Discrete(n)) for n in (8, 2))

    def reset(self, key):
        sticks = jax.random.randint(key, (), 4, 8)
        return (sticks, False), dict.fromkeys(self.action_spaces, sticks)

    def step(self, key, state, actions):
        sticks, is_second = state
        sticks = jnp.maximum(sticks - 1 - jnp.where(is_second, actions["second"], actions["first"]), 0)
        first = (sticks == 0) * jnp.where(is_second, -1.0, 1.0)
        seen = dict.fromkeys(self.action_spaces, sticks)
        return (sticks, ~is_second), PureStep(seen, {"first": first, "second": -first}, sticks == 0, False)

    def acting(self, state):
        return {"first": jnp.logical_not(state[1]), "second": state[1]}


class FixedNim(Nim):
    """It always starts with seven sticks, so nothing in it is random."""

    def reset(self, key):
        return (jnp.int32(7), False), dict.fromkeys(self.action_spaces, jnp.int32(7))


def aec_form(task):
    """A registered game in its turn-based form, although it has a parallel one."""
    return pettingzoo.make("aec", task)


class Crowd(PureParallel):
    """It claims to take turns, and lets all act."""

    def __init__(self):
        super().__init__()
        self.takes_turns = True


class FriendlyNim(Nim):
    def step(self, key, state, actions):
        state, step = super().step(key, state, actions)
        return state, step._replace(reward=step.reward["first"])
