"""Gives a single environment of gymnasium, dm_env or PettingZoo the one interface that a pool steps."""

import contextlib
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np

from ...runtime.errors import TroupeError
from ...runtime.user_instances import is_batch
from ..episodes.info import Info
from ..games.pettingzoo_games import PettingZooGame, is_pettingzoo
from ..pure.libraries import library_of, not_on_host
from ..specs.checks import BadValueError, one_number
from ..specs.conversion import check_mask_order, make_spec
from ..specs.observations import ExtraAxisError, ObservationReader
from ..specs.reading import Reading, check_repeatable
from ..specs.spaces import MASK, Nest
from ..specs.spec import EnvironmentSpec
from ..suites.registry import takes_keyword
from .wrappers import Seeding, ends_at_lost_life, method_of

Step = tuple[Any, Any, Any, Any, Info]  # observation, reward, discount, whether the episode ended, and info
_AS_A_VECTOR_ENV = (
    "have num_envs, single_observation_space and single_action_space, as gymnasium's VectorEnv does, and its factory "
    "an argument num_envs. Or step it in a loop of your own, with troupe.agents.build"
)


class Environment:
    """One environment, whose action mask is in `info` however it gave that. Each action is held for `repeat` steps."""

    def __init__(self, env: Any, name: str, reading: Reading, repeat: int = 1, is_users_own: bool = False) -> None:
        self._adapter = _adapter_for(env, name, reading)
        self.instance, self.render = self._adapter.env, self._adapter.render
        self._name, self._reading, self._repeat, self._is_users_own = name, reading, repeat, is_users_own
        self._seeding = Seeding(self.instance)
        is_game = isinstance(self.instance, PettingZooGame)
        self.spec = self.instance.game_spec if is_game else make_spec(*self._adapter.spaces, name, reading)
        # This is the method's name in Stable-Baselines3.
        self._action_masks = method_of(env, "action_masks") if self.spec.may_add_mask else None
        if reading.spec:
            reading.check_fit(self.spec, name)

    def settle_spec(self, keeps_random_state: bool = False) -> EnvironmentSpec:
        """Returns the run's spec. For a new run it may reset the environment, to see a first observation."""

        def look() -> tuple[Nest, Any]:
            with _seeded_for_a_while(self.instance) if keeps_random_state else contextlib.nullcontext():
                raw, info = self._adapter.reset(None if keeps_random_state else 0)
            try:
                return ObservationReader(self.spec).read(raw), self._with_mask(info).get(MASK)
            except BadValueError as error:
                raise TroupeError(f"{self._name} (environment 0, step 0): {explained(error)}.") from None

        spec = self._reading.spec_for(self.spec, self._name, look)
        if spec.adds_mask and not self._reading.spec:
            check_mask_order(self._adapter.spaces[1], spec.observation[MASK], f"{self._name}: its action mask")
        if self._repeat > 1:
            check_repeatable(spec, self._reading, self._name)
        return spec

    def reset(self, seed: int) -> tuple[Any, Info]:
        observation, info = self._adapter.reset(self._seeding.for_reset(seed))
        return observation, self._with_mask(info)

    def step(self, action: Any) -> Step:
        """Takes one step of the agent. A time limit ends the episode and keeps the discount."""
        total, kept = 0.0, 1.0
        for _ in range(self._repeat):
            observation, reward, discount, last, info = self._adapter.step(action)
            total += reward if isinstance(reward, float) else _as_number(reward)
            kept *= discount
            if last:
                break
        if self._action_masks and (kept or not last):
            info = self._with_mask(info)
        return observation, total, kept, last, info

    def close(self) -> None:
        if not self._is_users_own and hasattr(self.instance, "close"):
            self.instance.close()

    def _with_mask(self, info: Info) -> Info:
        return info if self._action_masks is None or MASK in info else {**info, MASK: self._action_masks()}


class _Gymnasium:
    def __init__(self, env: Any, name: str) -> None:
        self.env, self._name, self.spaces = env, name, (env.observation_space, env.action_space)
        if type(env.action_space).__module__.startswith("gym."):
            raise self._old_interface("its spaces come from the gym package")
        if not takes_keyword(getattr(env, "unwrapped", env).reset, "seed"):
            raise self._old_interface("reset() takes no seed")
        self._ale = env.unwrapped.ale if ends_at_lost_life(env) else None

    def reset(self, seed: int | None) -> tuple[Any, Info]:
        result = self.env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise self._old_interface("reset() does not return (observation, info)")
        return result

    def step(self, action: Any) -> Step:
        lives = self._ale.lives() if self._ale else 0
        try:
            observation, reward, terminated, truncated, info = self.env.step(action)
        except (TypeError, ValueError) as error:
            # gymnasium's own wrappers unpack the result too, so a wrong one may raise in any of them.
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            is_ours = frame.f_globals["__name__"].startswith((__name__, "gymnasium.wrappers", "gymnasium.core"))
            if "expected 5, got 4" in str(error):
                raise self._old_interface("step() returns four values") from None
            if "cannot unpack non-iterable NoneType" in str(error) and is_ours:
                raise TroupeError(f"{self._name}: step() returned None. Does it lack its `return`?") from None
            raise
        try:
            last = bool(terminated or truncated)
        except ValueError:
            raise no_vector_env(self._name, self.env, "terminated or truncated is an array") from None
        if last and self._ale and self._ale.lives() < lives and not self._ale.game_over():
            last = bool(truncated)  # a lost life cuts the return that agents learn, but the game goes on
        has_info = type(info) is dict or isinstance(info, Mapping)  # the first test is for speed
        return observation, reward, not terminated, last, info if has_info else {}

    def render(self) -> np.ndarray | None:
        return self.env.render() if getattr(self.env, "render_mode", None) == "rgb_array" else None

    def _old_interface(self, sign: str) -> TroupeError:
        return TroupeError(
            f"{self._name} is written for the old gym interface: {sign}. In gymnasium's, "
            "reset(seed=..., options=...) returns (observation, info), and step returns "
            "(observation, reward, terminated, truncated, info)."
        )


class _DmEnv:
    """dm_env's `reset` takes no seed, so a factory that takes `seed` gets one when the environment is made."""

    def __init__(self, env: Any) -> None:
        self.env, self.spaces = env, (env.observation_spec(), env.action_spec())

    def reset(self, seed: int | None) -> tuple[Any, Info]:
        return self.env.reset().observation, {}

    def step(self, action: Any) -> Step:
        step = self.env.step(action)
        return step.observation, step.reward, _as_number(step.discount, "discount"), step.last(), {}

    def render(self) -> np.ndarray | None:
        return self.env.physics.render(camera_id=0) if hasattr(self.env, "physics") else None


def no_vector_env(name: str, env: Any, sign: str) -> TroupeError:
    return TroupeError(
        f"{name} steps a batch ({sign}), but {type(env).__name__} lacks the batched interface. "
        f"It must {_AS_A_VECTOR_ENV}."
    )


def explained(error: BadValueError) -> str:
    """Says what is wrong with a single environment's value, and what to do if it is really a batch."""
    advice = f". If it steps a batch, it must {_AS_A_VECTOR_ENV}" if isinstance(error, ExtraAxisError) else ""
    return f"{error}{advice}"


def _adapter_for(env: Any, name: str, reading: Reading) -> _Gymnasium | _DmEnv:
    if library_of(env):
        raise not_on_host(name)
    if reading.planning:
        raise TroupeError(f"to plan, a policy needs a state that it can copy, so an environment in JAX, not {name}.")
    if is_pettingzoo(env):
        return _Gymnasium(PettingZooGame(env, name, reading), name)
    if hasattr(env, "observation_spec") and hasattr(env, "action_spec"):
        return _DmEnv(env)
    if is_batch(env):
        raise TroupeError(
            f"{name} is a vector environment. Give the factory an argument num_envs, and leave that out of env_args "
            "and env_workers at 0. Or return a single environment."
        )
    if hasattr(env, "num_envs") and hasattr(env, "step_async"):
        raise no_vector_env(name, env, "it has num_envs")
    if hasattr(env, "observation_space") and hasattr(env, "action_space"):
        return _Gymnasium(env, name)
    raise TroupeError(
        f"{name} gave {type(env).__name__}, not an environment: that needs observation_space and "
        "action_space (gymnasium), or observation_spec() and action_spec() (dm_env)."
    )


@contextlib.contextmanager
def _seeded_for_a_while(env: Any) -> Iterator[None]:
    """Gives a user's environment the generator of seed 0, so that all runs read it alike, and then its own again."""
    if not isinstance(core := getattr(env, "unwrapped", None), gymnasium.Env):
        yield
        return
    own, core.np_random = core.np_random, np.random.default_rng(0)
    try:
        yield
    finally:
        core.np_random = own


def _as_number(raw: Any, name: str = "reward") -> float:
    if (number := one_number(raw)) is None:
        raise BadValueError(f"the {name} is {raw!r:.60}, not one number")
    return number
