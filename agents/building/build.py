"""`build` makes an agent's parts for users who write their own training loop."""

import dataclasses
from collections.abc import Callable
from typing import Any

from ...configs.agent import ActingConfig
from ...configs.catalog import canonical_name
from ...configs.layers import Layer, file_layers, preset_for, settle
from ...configs.run import EXPERIENCE_FIELDS, READING_FIELDS, RunConfig
from ...configs.settings import settings_of
from ...environments.opening import spec_of_instance
from ...environments.specs.reading import Reading
from ...runtime.errors import TroupeError
from ...runtime.files import PathLike
from ...runtime.user_instances import id_of_instance, is_instance
from ...runtime.users_code import showing_users_frames
from ...runtime.xla.process import prepare_jax
from .parts import Parts
from .plan import plan_run

_RUN_FIELDS = (
    "env_args",
    "preset",
    "dataset",
    "steps",
    "seed",
    "devices",
    "deterministic",
    "debug",
    "actors",
    "max_policy_lag",
    "timeout",
    "open_server",
    "key",
    "replay_shards",
    *EXPERIENCE_FIELDS,
    *READING_FIELDS,
)


@showing_users_frames
def build(
    agent: str | Callable[..., Any], env: Any = None, *, config: PathLike | None = None, **settings: Any
) -> Parts:
    """Build an agent's parts, with no run folder, log or signal handler.

    `agent` is a name or a factory, and `env` an environment, its id or factory, or an `EnvironmentSpec`.
    `settings` are the agent's fields, and these of a run: `steps`, which schedules follow, `seed`, `env_args`,
    `preset`, `dataset`, `hindsight`, `demonstrations`, `demonstration_share`, `devices`, `actors`, `max_policy_lag`,
    `timeout`, `deterministic`, `debug`, `open_server`, `key`, `replay_shards`, `observation_keys`, `action_masks`,
    `uint8` and `info`. Without `steps`, from you or a preset, the learning rate stays constant.
    They override the YAML file `config`, which overrides the preset for the environment's id.
    An environment with discrete actions or uint8 observations is reset once, to see its masks and values.
    With `demonstrations`, it is also stepped for a few episodes, to check their rewards.
    """
    if unused := sorted(settings.keys() & settings_of(RunConfig).keys() - {*_RUN_FIELDS, "init_from"}):
        instead = " Choose the back end with parts.table(...)." if unused[0] == "replay" else ""
        raise TroupeError(f"{unused[0]} is a setting of `train`, and would do nothing in a loop of your own.{instead}")
    instance = env if is_instance(env) else None
    if instance is not None:
        if "env_args" in settings:
            raise TroupeError("env_args are for making an environment, and this one is made. Leave them out.")
        env = id_of_instance(instance)
    own = Layer(settings | ({"env": env} if env or instance is not None else {}))
    name, layers = canonical_name(agent), [*file_layers(config), own]
    run, agent_config = settle(name, layers)
    named = {key for layer in (preset_for(name, run.env, run.preset), *layers) for key in layer.values}
    if not (run.dataset or named & {"steps", "learning_rate_schedule"}):  # The loop may go on for any number of steps.
        agent_config = dataclasses.replace(agent_config, learning_rate_schedule="constant")
    run = dataclasses.replace(run, actors=run.actors if "actors" in settings else 0, launcher="local", learners=1)
    if run.init_from:
        raise TroupeError(
            "init_from works only with `train`. In a loop of your own, pass init_from=None, "
            "and give the learner its weights with learner.set_params or learner.restore."
        )
    if not run.dataset and not isinstance(agent_config, ActingConfig):
        raise TroupeError(f"{run.agent} learns from recorded episodes. Add dataset=, with a Minari id or an .npz file.")
    if not (run.dataset or run.env or instance is not None):
        raise TroupeError("which environment? Pass one, or its id, as in build('dqn', 'CartPole-v1').")
    spec = None if instance is None else spec_of_instance(instance, Reading.of(run))
    prepare_jax(run.devices, run.deterministic)
    plan = plan_run(run, agent_config, spec, instance=instance)
    if plan.spec.game:
        raise TroupeError("a loop of your own is for one agent that does not plan. Use `train` for games.")
    return Parts(plan, is_from_an_instance=instance is not None)
