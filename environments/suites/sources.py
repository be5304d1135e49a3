"""From the text of `--env` to an environment."""

import contextlib
import inspect
import io
import os
import re
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv

from ...configs.settings import Setting
from ...runtime.closing import release
from ...runtime.environment_variables import environment_variables
from ...runtime.errors import TroupeError, suggestion
from ...runtime.extras import import_extra
from ...runtime.lending import borrow, is_lent, lent_instance
from ...runtime.references import import_module, resolve
from ..host.adapters import Environment, no_vector_env
from ..host.repeats import REPEAT
from ..host.simulators import as_vector_env
from ..pure.libraries import is_pure_id, library_of, not_on_host
from ..specs.reading import Reading
from .atari import is_atari_id, make_atari, refuse_other_atari_id
from .atari_batch import own_vector_form
from .registry import UnknownIdError, check_arguments, make_registered, registered_takes, takes_keyword

_MOST_REPEATS = 1000
_PETTINGZOO_FACTORIES = ("env", "parallel_env", "raw_env")


@dataclass(frozen=True)
class EnvironmentSource:
    """All that a process needs to make the environment again."""

    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    render: bool = False
    reading: Reading = field(default_factory=Reading)
    needs_instances: bool = True  # rather than an id's own vector form

    def make(self, seed: int) -> Environment:
        """Makes one environment that a pool can step."""
        if is_lent(self.name):
            return Environment(borrow(self.name), self.name, self.reading, is_borrowed=True)
        source, repeat = self.without_repeat()
        env = source.instantiate(seed)
        try:
            return Environment(env, self.name, self.reading, repeat)
        except BaseException:
            release(env)
            raise

    def make_vector(self, seeds: Sequence[int]) -> VectorEnv | None:
        """One environment for all of these seeds, if the name stands for such a thing."""
        if is_lent(self.name) or lent_instance(self.name) is not None:
            return as_vector_env(borrow(self.name), self.name)
        if self.factory is None:
            return None if self.needs_instances or self.arguments else own_vector_form(self.name, len(seeds))
        if not self.takes_count:
            return None
        env = self.with_count(len(seeds)).instantiate(seeds[0])
        with contextlib.ExitStack() as unless_taken:
            unless_taken.callback(release, env)
            if (vector := as_vector_env(env, self.name)) is not None:
                if vector.num_envs != len(seeds):
                    raise TroupeError(f"{self.name} was asked for num_envs={len(seeds)}, and made {vector.num_envs}.")
                unless_taken.pop_all()
                return vector
        if self.needs_count and not library_of(env):
            raise no_vector_env(self.name, env, "its factory needs num_envs")
        return None

    def with_count(self, count: int) -> "EnvironmentSource":
        return replace(self, arguments={**self.arguments, "num_envs": count}) if self.takes_count else self

    def without_repeat(self) -> tuple["EnvironmentSource", int]:
        """Troupe repeats actions itself, unless the environment's own code takes that argument."""
        if REPEAT not in self.arguments or self._repeats_by_itself:
            return self, 1
        arguments, limits = dict(self.arguments), {"at_least": 1, "at_most": _MOST_REPEATS}
        repeat = Setting(REPEAT, int, 1, limits).convert(arguments.pop(REPEAT), f"env_args: {REPEAT}")
        return replace(self, arguments=arguments), repeat

    @property
    def _repeats_by_itself(self) -> bool:
        if self.factory:
            return self.takes(REPEAT)
        module, colon, attribute = self.name.partition(":")
        if colon:
            import_module(module)
        return registered_takes(attribute or self.name, REPEAT)

    def takes(self, argument: str) -> bool:
        """Whether its factory accepts this keyword."""
        return (factory := self.factory) is not None and takes_keyword(factory, argument)

    @property
    def takes_count(self) -> bool:
        """Whether its factory has an argument `num_envs` that the user has left to Troupe."""
        factory = None if "num_envs" in self.arguments else self.factory
        return factory is not None and "num_envs" in inspect.signature(factory).parameters

    @property
    def needs_count(self) -> bool:
        factory = self.factory if self.takes_count else None
        return (
            factory is not None and inspect.signature(factory).parameters["num_envs"].default is inspect.Parameter.empty
        )

    @property
    def is_function(self) -> bool:
        """Whether the user's own function makes it. Unlike a class or an id, that may return one object twice."""
        return self.factory is not None and not inspect.isclass(self.factory)

    @property
    def factory(self) -> Callable[..., Any] | None:
        """The user's function or class, unless the name is an id."""
        _, colon, attribute = self.name.partition(":")
        if not colon or _is_id(attribute):
            return None
        try:
            found = resolve(self.name)
        except TroupeError:  # an id without a version, or a mistake that `make` names
            return None
        return found if callable(found) else None

    def instantiate(self, seed: int) -> Any:
        """The object that the name stands for, as its library or its author made it."""
        if is_pure_id(self.name):
            raise not_on_host(self.name)
        suite, _, task = self.name.partition("/")
        module, colon, attribute = self.name.partition(":")
        if suite == "dm_control":
            return _dm_control(task, self.arguments, seed, self.render)
        if suite == "bsuite":
            return _bsuite(task, self.arguments, seed)
        if suite == "pettingzoo":
            return _pettingzoo(task, {**self.arguments, **({"render_mode": "rgb_array"} if self.render else {})})
        if not colon:
            return self._registered(self.name)
        if _is_id(attribute):
            import_module(module)
            return self._registered(attribute)
        return self._from_factory(attribute, seed)

    def _from_factory(self, attribute: str, seed: int) -> Any:
        try:
            factory = resolve(self.name)
        except TroupeError:
            if any(spec.name == attribute for spec in gymnasium.registry.values()):
                return self._registered(attribute)
            raise
        if not callable(factory):
            raise TroupeError(f"{self.name} must be a function or class that makes an environment.")
        accepted = inspect.signature(factory).parameters
        offered = {"seed": seed} | ({"render_mode": "rgb_array"} if self.render else {})
        arguments = {key: value for key, value in offered.items() if key in accepted}
        if self.render and attribute in _PETTINGZOO_FACTORIES and takes_keyword(factory, "render_mode"):
            arguments["render_mode"] = "rgb_array"
        arguments |= self.arguments
        check_arguments(factory, arguments, self.name)
        return factory(**arguments)

    def _registered(self, name: str) -> gymnasium.Env:
        arguments = dict(self.arguments) | ({"render_mode": "rgb_array"} if self.render else {})
        if name == "troupe/CartPoleNoVelocity-v1":
            env = make_registered("CartPole-v1", arguments)
            full = env.observation_space
            positions = gymnasium.spaces.Box(full.low[::2], full.high[::2])  # type: ignore[attr-defined]
            return gymnasium.wrappers.TransformObservation(env, lambda state: state[::2], positions)
        if is_atari_id(name):
            return make_atari(name, arguments)
        try:
            return make_registered(name, arguments)
        except UnknownIdError:
            refuse_other_atari_id(name)
            raise


def _is_id(attribute: str) -> bool:
    return bool(re.search(r"/|-v\d+$", attribute))


def _dm_control(task: str, arguments: Mapping[str, Any], seed: int, render: bool) -> Any:
    # Without a screen it warns, and if asked to draw it fails with tracebacks of its own.
    is_blind = render and sys.platform == "linux" and not os.environ.keys() & {"DISPLAY", "MUJOCO_GL"}
    with warnings.catch_warnings(action="ignore"), environment_variables({"MUJOCO_GL": "disable"} if is_blind else {}):
        suite = import_extra("dm_control.suite", "dm-control", f"dm_control/{task}")
    tasks = {f"{domain}-{name}": (domain, name) for domain, name in suite.ALL_TASKS}
    if task not in tasks:
        hint = suggestion(f"dm_control/{task}", [f"dm_control/{known}" for known in tasks])
        raise TroupeError(f"dm_control has no DOMAIN-TASK '{task}'.{hint}")
    domain, name = tasks[task]
    check_arguments(getattr(suite, domain).SUITE[name], arguments, f"dm_control/{task}")
    return suite.load(domain, name, task_kwargs={"random": seed, **arguments})


def _pettingzoo(task: str, arguments: Mapping[str, Any]) -> Any:
    """In its parallel form, if it has one."""
    name = f"pettingzoo/{task}"
    pettingzoo = import_extra("pettingzoo", "pettingzoo", name)
    import_extra("mpe2", "pettingzoo", name)  # which registers its own
    if task not in pettingzoo.aec_registry:
        hint = suggestion(name, [f"pettingzoo/{known}" for known in pettingzoo.aec_registry])
        raise TroupeError(f"PettingZoo has no environment '{task}'.{hint}")
    try:
        return pettingzoo.make("parallel" if task in pettingzoo.parallel_registry else "aec", task, **arguments)
    except pettingzoo.env_registry.exceptions.FailedToImport as error:
        family = task.partition("/")[0]
        raise TroupeError(
            f"{name} needs a package that is not installed ({error.__cause__}). "
            f"Install it with: pip install 'pettingzoo[{family}]'"
        ) from None
    except (AssertionError, TypeError, ValueError) as error:
        if not arguments:
            raise
        raise TroupeError(f"env_args do not fit {name}: {error}") from None


def _bsuite(task: str, arguments: Mapping[str, Any], seed: int) -> Any:
    bsuite = import_extra("bsuite.bsuite", "bsuite", f"bsuite/{task}")
    settings = import_extra("bsuite.sweep", "bsuite", f"bsuite/{task}").SETTINGS
    task = task if "/" in task else f"{task}/0"
    if task not in settings:
        hint = suggestion(f"bsuite/{task}", [f"bsuite/{known}" for known in settings])
        raise TroupeError(f"bsuite has no environment '{task}'.{hint}")
    factory = bsuite.EXPERIMENT_NAME_TO_ENVIRONMENT[task.partition("/")[0]]
    takes_seed = "seed" in inspect.signature(factory).parameters
    chosen = dict(settings[task]) | ({"seed": seed} if takes_seed else {}) | dict(arguments)
    check_arguments(factory, chosen, f"bsuite/{task}")
    with contextlib.redirect_stdout(io.StringIO()):
        env = factory(**chosen)
    if not takes_seed and hasattr(env, "_rng"):  # deep_sea_stochastic's loader does not pass one on
        env._rng = np.random.RandomState(seed)
    return env
