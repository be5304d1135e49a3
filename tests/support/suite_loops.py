"""Each suite in JAX, played as its own library documents. Nothing here comes from Troupe's adapters.

A loop's `reset` and `step` give the library's state and a `Seen`. Its `choose` draws a legal action, and gives it as
the library takes it and as Troupe's manual says that Troupe takes it. `limit` is the number of steps after which the
library is told to cut an episode, through its own arguments. States lose their weak types, so that each step compiles
only once.
"""

import dataclasses
import functools
import inspect
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

FAR = 10_000  # added to a time limit, to see whether an episode ends without it


class Seen(NamedTuple):
    """In a game, `observation` and `reward` are dicts by agent."""

    observation: Any
    reward: Any = None
    last: bool = False
    terminated: bool | None = False  # None where the library reports a time limit as it does an ending
    movers: list[str] | None = None  # in a game
    world_state: Any = None


def any_of(mask, random):
    allowed = np.flatnonzero(mask)
    return np.int32(random.choice(allowed) if len(allowed) else 0)


def sample(space, random):
    """From a space of gymnax or JaxMARL."""
    if hasattr(space, "n"):
        return np.int32(random.integers(space.n))
    return random.uniform(space.low, space.high, space.shape).astype(np.float32)


def strongly_typed(tree):
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), tree)


class Loop:
    has_limit = True

    def inner_key(self, key):
        """The key that the task's transition gets when `step` is given this one."""
        return key

    def in_step_with(self, state, other):
        """Rigid bodies are chaotic, and two compiled programs round differently. So the library takes each step from
        the bodies' positions and speeds in `other`. It keeps its own counts, and all else in its state.
        """
        for part in jax.tree.leaves(other, is_leaf=lambda part: hasattr(part, "metrics")):
            for field in ("pipeline_state", "data") if hasattr(part, "metrics") else ():
                if hasattr(part, field):
                    return state.replace(**{field: getattr(part, field)})
        return state

    def ends_without_limit(self, seed, steps):
        """Whether the episode of these keys and actions also ends where the library's time limit is far away."""
        state, seen = self.roomier.reset(seed)
        for key, action in steps:
            state, seen = self.roomier.step(key, state, action)
        return seen.last


class Gymnax(Loop):
    def __init__(self, task, limit=None):
        import gymnax

        self.env, params = gymnax.make(task)
        self.params = params.replace(max_steps_in_episode=limit) if limit else params
        self._reset = jax.jit(lambda key: self.env.reset(key, self.params))
        self._step = jax.jit(lambda *inputs: self.env.step(*inputs, self.params))

    def inner_key(self, key):
        return jax.random.split(key)[0]  # the other half is for its reset

    def reset(self, seed):
        observation, state = self._reset(jax.random.key(seed))
        return state, Seen(observation)

    def step(self, key, state, action):
        _, state, reward, terminated, truncated, info = self._step(key, state, action)
        return state, Seen(info["final_observation"], reward, bool(terminated) or bool(truncated), bool(terminated))

    def choose(self, state, seen, random):
        return (sample(self.env.action_space(self.params), random),) * 2


class Brax(Loop):
    """Its training wrapper counts the steps. The wrappers that batch and reset are left off."""

    def __init__(self, task, limit=None):
        from brax import envs

        self._use(envs.create(task, auto_reset=False, **({"episode_length": limit} if limit else {})))

    def _use(self, env):
        self._reset, self._size = jax.jit(lambda key: strongly_typed(env.reset(key))), env.action_size
        self._step = jax.jit(lambda state, action: strongly_typed(env.step(state, action)))

    def reset(self, seed):
        state = self._reset(jax.random.PRNGKey(seed))
        return state, Seen(state.obs)

    def step(self, key, state, action):
        state = self._step(state, action)
        last = bool(state.done)
        return state, Seen(state.obs, state.reward, last, last and not state.info["truncation"])

    def choose(self, state, seen, random):
        return (random.uniform(-1, 1, self._size).astype(np.float32),) * 2


class Playground(Brax):
    """As `wrap_for_brax_training` wraps it, with the values that Playground's training configs pass."""

    def __init__(self, task, limit=None, **overrides):
        from brax.envs.wrappers.training import EpisodeWrapper
        from mujoco_playground import registry

        config = registry.get_default_config(task)
        config.update({"impl": "jax"} | overrides | ({"episode_length": limit} if limit else {}))
        self._use(EpisodeWrapper(registry.load(task, config), config.episode_length, config.action_repeat))


class Pgx(Loop):
    """Troupe names players by their seats, starting with the one who moves first."""

    has_limit = False

    def __init__(self, task, limit=None):
        import pgx

        env = pgx.make(task)
        self._count, self._init, self._step = env.num_players, jax.jit(env.init), jax.jit(env.step)

    def reset(self, seed):
        state = jax.device_get(self._init(jax.random.key(seed)))
        self._first = int(state.current_player)
        return state, self._seen(state)._replace(reward=None)

    def step(self, key, state, action):
        state = jax.device_get(self._step(state, action, key))
        return state, self._seen(state)

    def choose(self, state, seen, random):
        action = any_of(state.legal_action_mask, random)
        if self._count == 1:
            return action, action
        return action, {name: action if name in seen.movers else np.int32(0) for name in self._names()}

    def _names(self):
        return [f"player_{(number - self._first) % self._count}" for number in range(self._count)]

    def _seen(self, state):
        observation = {"observation": state.observation, "action_mask": state.legal_action_mask}
        ending = bool(state.terminated | state.truncated), bool(state.terminated)
        if self._count == 1:
            return Seen(observation, state.rewards[0], *ending)
        mover = self._names()[state.current_player]
        return Seen({mover: observation}, dict(zip(self._names(), state.rewards, strict=True)), *ending, [mover])


class Jumanji(Loop):
    # The parts that Jumanji's pages on its tasks for several agents give a first axis of agents.
    BY_AGENT = ("agents_view", "action_mask", "searcher_views", "positions")

    def __init__(self, task, limit=None):
        import jumanji

        self.task, self.env = task, jumanji.make(task, **({"time_limit": limit} if limit else {}))
        self.has_limit = "time_limit" in inspect.signature(type(self.env)).parameters
        self._reset, self._step = jax.jit(self.env.reset), jax.jit(self.env.step)
        self._agents = [f"agent_{row}" for count in self.env.reward_spec.shape for row in range(count)]

    @functools.cached_property
    def roomier(self):
        return Jumanji(self.task, self.env.time_limit + 10)

    def reset(self, seed):
        state, step = jax.device_get(self._reset(jax.random.PRNGKey(seed)))
        self._time = 0
        return state, self._seen(step)._replace(reward=None)

    def step(self, key, state, action):
        state, step = jax.device_get(self._step(state, action))
        self._time += 1
        return state, self._seen(step)

    def choose(self, state, seen, random):
        spec, mask = self.env.action_spec, self._mask
        if np.dtype(spec.dtype).kind == "f":
            action = random.uniform(spec.minimum, spec.maximum, spec.shape).astype(np.float32)
        elif mask is None:
            action = random.integers(spec.minimum, np.asarray(spec.maximum) + 1, spec.shape).astype(spec.dtype)
        elif self._is_joint(mask):
            choice = any_of(mask, random)
            return np.array(np.unravel_index(choice, mask.shape), spec.dtype), choice
        else:
            rows = [any_of(row, random) for row in mask.reshape(-1, mask.shape[-1])]
            action = np.array(rows, spec.dtype).reshape(spec.shape)
        return action, dict(zip(self._agents, action, strict=True)) if self._agents else action

    def _is_joint(self, mask):
        """Whether the mask has an axis for each of the action's choices."""
        counts = getattr(self.env.action_spec, "num_values", ())
        return np.ndim(counts) == 1 and mask.shape == tuple(np.asarray(counts))

    def _seen(self, step):
        observation, reward, last = as_dicts(step.observation), step.reward, bool(step.last())
        self._mask = observation.get("action_mask")
        if self._mask is not None and self._is_joint(self._mask):
            observation["action_mask"] = self._mask.ravel()
        if self._agents:
            reward = dict(zip(self._agents, reward, strict=True))
            observation = {
                agent: {key: part[row] if key in self.BY_AGENT else part for key, part in observation.items()}
                for row, agent in enumerate(self._agents)
            }
        is_unclear = last and self.has_limit and self._time >= self.env.time_limit
        terminated = None if is_unclear else last and not np.any(step.discount)
        return Seen(observation, reward, last, terminated, self._agents or None)


def as_dicts(value):
    if dataclasses.is_dataclass(value):
        return {field.name: as_dicts(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if hasattr(value, "_asdict"):
        return {key: as_dicts(part) for key, part in value._asdict().items()}
    return value


class JaxMARL(Loop):
    """`step` is `step_env` followed by a reset that hides the last observation, so this calls `step_env`.

    Masks are those that JaxMARL's own `CTRolloutManager` gives its learners: SMAX's and Hanabi's.
    """

    def __init__(self, task, limit=None, **arguments):
        import jaxmarl

        self.task, self._arguments = task, arguments
        if task.startswith("MPE_simple_facmac_") and limit:  # Most of these take no arguments.
            self.env = jaxmarl.make(task)
            vars(self.env).update(self._limiting(limit))
        else:
            self.env = jaxmarl.make(task, **arguments | self._limiting(limit))
        self.has_limit = bool(self._limiting(FAR))
        self._reset = jax.jit(lambda key: self._with_masks(*self.env.reset(key)))
        self._step = jax.jit(lambda *inputs: self._with_masks(*self.env.step_env(*inputs)))

    @property
    def is_brax(self):
        return self.task.split("_")[0] in ("ant", "halfcheetah", "hopper", "humanoid", "walker2d")

    def _limiting(self, limit):
        """The constructor's arguments that end an episode after so many steps."""
        if self.is_brax:
            return {"auto_reset": False} | ({"episode_length": limit} if limit else {})
        if not limit or self.task in ("hanabi", "switch_riddle"):
            return {}
        if self.task == "coin_game":
            return {"num_outer_steps": limit // 10}  # rounds of ten steps
        counts_from_zero = self.task.startswith("MPE") or self.task.endswith("SMAX")
        return {"max_steps": limit - counts_from_zero}

    @functools.cached_property
    def roomier(self):
        return JaxMARL(self.task, FAR, **self._arguments)

    def _with_masks(self, observations, state, *rest):
        name = self.env.name.lower()
        masks = self.env.get_legal_moves(state) if "hanabi" in name else None
        masks = self.env.get_avail_actions(state) if "smax" in name else masks
        return masks, observations, state, *rest

    def reset(self, seed):
        masks, observations, state = jax.device_get(self._reset(jax.random.key(seed)))
        return state, self._seen(masks, observations)

    def step(self, key, state, actions):
        masks, observations, state, rewards, dones, info = jax.device_get(self._step(key, state, actions))
        last = terminated = bool(dones["__all__"])
        if last and self.has_limit:
            terminated = not info["truncation"] if self.is_brax else None
        rewards = {agent: rewards[agent] for agent in self.env.agents}
        return state, self._seen(masks, observations)._replace(reward=rewards, last=last, terminated=terminated)

    def choose(self, state, seen, random):
        actions = {
            agent: any_of(own["action_mask"], random)
            if isinstance(own, dict)
            else sample(self.env.action_space(agent), random)
            for agent, own in seen.observation.items()
        }
        return actions, actions

    def _seen(self, masks, observations):
        agents = movers = list(self.env.agents)
        own = {agent: observations[agent] for agent in agents}
        if masks:
            own = {agent: {"observation": own[agent], "action_mask": masks[agent]} for agent in agents}
        if self.task == "hanabi":  # whoever waits may only pass, which is the last action
            movers = [agent for agent in agents if not masks[agent][-1]]
        return Seen(own, movers=movers, world_state=observations.get("world_state"))
