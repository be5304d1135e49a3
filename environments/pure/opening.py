"""From the text of `--env` to a pure environment."""

import re

from ...configs.run import RunConfig
from ..suites import EnvironmentSource
from .gymnax_suite import make_gymnax
from .protocol import follows_protocol
from .traced import TracedEnvironment

_SUITES = {"gymnax": make_gymnax}


def open_pure(run: RunConfig) -> TracedEnvironment | None:
    """The run's environment if it is written in JAX."""
    name = run.env or ""
    suite, _, task = name.partition("/")
    if suite in _SUITES:
        return TracedEnvironment(_SUITES[suite](task, run.env_args), name)
    _, colon, attribute = name.partition(":")
    if not colon or re.search(r"/|-v\d+$", attribute) or run.env_workers:
        return None
    env = EnvironmentSource(name, run.env_args)._from_factory(attribute, seed=0)
    if follows_protocol(env):
        return TracedEnvironment(env, name)
    if hasattr(env, "close"):
        env.close()
    return None
