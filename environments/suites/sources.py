"""Makes the environment that the text of `--env` names."""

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

import numpy as np
from gymnasium.vector import VectorEnv

from ...configs.settings import Setting
from ...runtime.errors import TroupeError, import_extra
from ...runtime.interrupts import release
from ...runtime.processes import environment_variables
from ...runtime.references import import_module, resolve
from ...runtime.user_instances import is_instance_name, require_user_instance, user_instance
from ..host.adapters import Environment, no_vector_env
from ..host.simulators import as_vector_env
from ..pure.libraries import is_pure_id, library_of, not_on_host
from ..specs.reading import REPEAT, Reading
from .atari import is_atari_id, make_atari, make_atari_batch
from .registry import check_arguments, check_task, find_registered, make_registered, registered_takes, takes_keyword

_REPEAT_SETTING = Setting(REPEAT, int, 1, {"at_least": 1, "at_most": 1000})
_PETTINGZOO_FACTORIES = (":env", ":parallel_env", ":raw_env")  # these take render_mode among their **kwargs
_OWN_SUITES = ("dm_control/", "bsuite/", "pettingzoo/")  # made without gymnasium, even if Shimmy registers them
_LIKE_AN_ID = re.compile(r"/|-v\d+$")


@dataclass(frozen=True)
class EnvironmentSource:
    """Holds all that a process needs to make the environment."""

    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    render: bool = False
    reading: Reading = field(default_factory=Reading)
    needs_instances: bool = True  # if not, ALE's own batch may stand in for them

    def make(self, seed: int) -> Environment:
        """Makes one environment that a pool can step."""
        if is_instance_name(self.name):
            return Environment(require_user_instance(self.name), self.name, self.reading, is_users_own=True)
        source, repeat = self.without_repeat()
        env = source.instantiate(seed)
        try:
            return Environment(env, self.name, self.reading, repeat)
        except BaseException:
            release(env)
            raise

    def make_vector(self, seeds: Sequence[int]) -> VectorEnv | None:
        """Makes one batch with an environment for each seed, or returns None if the name stands for no batch."""
        if is_instance_name(self.name) or user_instance(self.name) is not None:
            return as_vector_env(require_user_instance(self.name), self.name)
        if not (self.factory or self.needs_instances or self.arguments):
            return make_atari_batch(self.name, len(seeds))
        if not self.takes_count:
            return None
        with contextlib.ExitStack() as unless_taken:
            unless_taken.callback(release, env := self.with_count(len(seeds)).instantiate(seeds[0]))
            if (vector := as_vector_env(env, self.name)) is not None:
                if vector.num_envs != len(seeds):
                    raise TroupeError(f"{self.name} was asked for num_envs={len(seeds)}, and made {vector.num_envs}.")
                unless_taken.pop_all()
            elif self.needs_count and not library_of(env):
                raise no_vector_env(self.name, env, "its factory needs num_envs")
        return vector

    def instantiate(self, seed: int) -> Any:
        """Returns the object that the name stands for, as its library or its author makes it."""
        if is_pure_id(self.name):
            raise not_on_host(self.name)
        suite, _, task = self.name.partition("/")
        rendering = {"render_mode": "rgb_array"} if self.render else {}
        if suite == "dm_control":
            return _make_dm_control(task, self.arguments, seed, self.render)
        if suite == "bsuite":
            return _make_bsuite(task, self.arguments, seed)
        if suite == "pettingzoo":
            return _make_pettingzoo(task, {**self.arguments, **rendering})
        if not (factory := self.factory):
            name = self._registered_id()
            return (make_atari if is_atari_id(name) else make_registered)(name, {**self.arguments, **rendering})
        offered = {key: value for key, value in ({"seed": seed} | rendering).items() if key in self._parameters}
        if self.name.endswith(_PETTINGZOO_FACTORIES) and self.takes("render_mode"):
            offered |= rendering
        check_arguments(factory, arguments := {**offered, **self.arguments}, self.name)
        return factory(**arguments)

    def with_count(self, count: int) -> "EnvironmentSource":
        return replace(self, arguments={**self.arguments, "num_envs": count}) if self.takes_count else self

    def without_repeat(self) -> tuple["EnvironmentSource", int]:
        """Splits off `action_repeat`, which Troupe applies unless the environment's own code takes that argument."""
        if REPEAT not in self.arguments:
            return self, 1
        is_registered = not (self.factory or self.name.startswith(_OWN_SUITES))
        if registered_takes(self._registered_id(), REPEAT) if is_registered else self.takes(REPEAT):
            return self, 1
        arguments = dict(self.arguments)
        repeat = _REPEAT_SETTING.convert(arguments.pop(REPEAT), f"env_args: {REPEAT}")
        return replace(self, arguments=arguments), repeat

    def takes(self, argument: str) -> bool:
        """Whether its factory accepts this keyword."""
        return (factory := self.factory) is not None and takes_keyword(factory, argument)

    @property
    def takes_count(self) -> bool:
        """Whether its factory has an argument `num_envs` that the user has left to Troupe."""
        return "num_envs" not in self.arguments and "num_envs" in self._parameters

    @property
    def needs_count(self) -> bool:
        return self.takes_count and self._parameters["num_envs"].default is inspect.Parameter.empty

    @property
    def factory(self) -> Callable[..., Any] | None:
        """The user's function or class, or None if the name is an id."""
        _, colon, attribute = self.name.partition(":")
        if not colon or _LIKE_AN_ID.search(attribute):
            return None
        try:
            found = resolve(self.name)
        except TroupeError:  # an id without a version, or a mistake that `_registered_id` raises
            return None
        return found if callable(found) else None

    @property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(factory).parameters if (factory := self.factory) else {}

    def _registered_id(self) -> str:
        """Returns the id in a name that has no factory, once the module that registers it is imported."""
        module, colon, attribute = self.name.partition(":")
        if not colon:
            return self.name
        if not (_LIKE_AN_ID.search(attribute) or find_registered(attribute)):
            resolve(self.name)
            raise TroupeError(f"{self.name} must be a function or class that makes an environment.")
        import_module(module)
        return attribute


def _make_dm_control(task: str, arguments: Mapping[str, Any], seed: int, render: bool) -> Any:
    # Without a screen it warns, and if asked to draw it fails with tracebacks of its own.
    is_blind = render and sys.platform == "linux" and not os.environ.keys() & {"DISPLAY", "MUJOCO_GL"}
    with warnings.catch_warnings(action="ignore"), environment_variables({"MUJOCO_GL": "disable"} if is_blind else {}):
        suite = import_extra("dm_control.suite", "dm-control", f"dm_control/{task}")
    check_task("dm_control", task, map("-".join, suite.ALL_TASKS))
    domain, name = task.split("-")
    check_arguments(getattr(suite, domain).SUITE[name], arguments, f"dm_control/{task}")
    return suite.load(domain, name, task_kwargs={"random": seed, **arguments})


def _make_pettingzoo(task: str, arguments: Mapping[str, Any]) -> Any:
    """Makes a game in its parallel form, if it has one."""
    name = f"pettingzoo/{task}"
    pettingzoo = import_extra("pettingzoo", "pettingzoo", name)
    import_extra("mpe2", "pettingzoo", name)  # which registers its own games
    check_task("pettingzoo", task, pettingzoo.aec_registry)
    try:
        return pettingzoo.make("parallel" if task in pettingzoo.parallel_registry else "aec", task, **arguments)
    except pettingzoo.env_registry.exceptions.FailedToImport as error:
        raise TroupeError(
            f"{name} needs a package that is not installed ({error.__cause__}). "
            f"Install it with: pip install 'pettingzoo[{task.partition('/')[0]}]'"
        ) from None
    except (AssertionError, TypeError, ValueError) as error:
        if not arguments:
            raise
        raise TroupeError(f"env_args do not fit {name}: {error}") from None


def _make_bsuite(task: str, arguments: Mapping[str, Any], seed: int) -> Any:
    bsuite = import_extra("bsuite.bsuite", "bsuite", f"bsuite/{task}")
    settings = import_extra("bsuite.sweep", "bsuite", f"bsuite/{task}").SETTINGS
    check_task("bsuite", task := task if "/" in task else f"{task}/0", settings)
    factory = bsuite.EXPERIMENT_NAME_TO_ENVIRONMENT[task.partition("/")[0]]
    takes_seed = "seed" in inspect.signature(factory).parameters
    chosen = dict(settings[task]) | ({"seed": seed} if takes_seed else {}) | dict(arguments)
    check_arguments(factory, chosen, f"bsuite/{task}")
    with contextlib.redirect_stdout(io.StringIO()):
        env = factory(**chosen)
    if not takes_seed and hasattr(env, "_rng"):  # deep_sea_stochastic's loader does not pass a seed on
        env._rng = np.random.RandomState(seed)
    return env
