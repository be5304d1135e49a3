"""Writes `--help`, with the flags that most people need first, and the rest in groups."""

import textwrap
from collections.abc import Sequence

from ..configs.auto import AUTO
from ..configs.catalog import BUILT_IN
from ..configs.run import GAME_FIELDS
from ..configs.settings import Setting
from .commands import GROUPS
from .flags import describe_flags
from .run_commands import Command

_FIRST, _OWN, _AGENT, _OTHERS = "Most used", "More flags of this command", "The agent", "More settings of the run"
_FIELDS = {
    _FIRST: "env env_args dataset steps seed out seeds search trials learning_rate discount",
    _OWN: "",
    _AGENT: "",
    "Replay and updates": "batch_size n_step replay_size min_replay_size samples_per_insert updates_per_call "
    "prioritized priority_exponent importance_exponent anneal_importance reset_every random_shift",
    "Networks": "core core_size share_torso value_keys",
    "Optimiser": "",
    "Your own code": "add loss loss_settings callbacks debug log_layers",
    "The environment": "num_envs observation_keys action_masks uint8 stack_axes info randomize randomize_per "
    "env_workers env_timeout",
    "Other experience": "hindsight demonstrations demonstration_share expert init_from init_checkpoint",
    "Evaluation, logs and checkpoints": "eval_every eval_episodes eval_env_args eval_sample eval_max_steps "
    "target_return log_every loggers checkpoint_seconds keep_checkpoints",
    "Games": " ".join(GAME_FIELDS) + " average_rewards",
    "Several processes and devices": "actors learners devices replay replay_shards overlap parameter_period launcher "
    "max_restarts max_policy_lag timeout key open_server ray_address ray_resources",
    _OTHERS: "",
}
_TITLES = {name: title for title, names in _FIELDS.items() for name in names.split()}
_BY_OWNER = {"RunConfig": _OTHERS, "NetworkConfig": "Networks", "OptimizerConfig": "Optimiser"}


def overview() -> str:
    parts = ["Troupe trains reinforcement-learning agents.", "usage: troupe COMMAND ..."]
    for title, commands in GROUPS.items():
        lines = (f"  {f'{each.__name__.lower()} {each.usage}':16}{each.__doc__}" for each in commands)
        parts.append("\n".join([f"{title}:", *lines]))
    parts.append(
        "Start with:  troupe train auto --env CartPole-v1\n"
        "`troupe COMMAND --help` lists a command's flags, and `troupe train AGENT --help` an agent's too."
    )
    return "\n\n".join(parts)


def help_of(
    name: str, kind: type[Command], agent: str | None, flags: Sequence[Setting], fields: Sequence[Setting]
) -> str:
    """`flags` are the command's own, and `fields` are those of the run and of its agent."""
    sections: dict[str, list[Setting]] = {title: [] for title in _FIELDS} if fields else {"Flags": [*flags]}
    for each in flags if fields else ():
        sections[_FIRST if _TITLES.get(each.name) == _FIRST else _OWN].append(each)
    for each in fields:
        usual = each.owner if each.owner.startswith("The add-on") else _BY_OWNER.get(each.owner, _AGENT)
        sections.setdefault(_TITLES.get(each.name, usual), []).append(each)
    sections.get(_FIRST, []).sort(key=lambda each: _FIELDS[_FIRST].split().index(each.name))
    parts = [f"usage: troupe {name} {agent or kind.usage} [FLAGS]", str(kind.__doc__)]
    if kind.takes == "agent":
        parts.append(
            "Defaults are in brackets. A preset for the environment overrides them; see `troupe list`."
            if agent and agent != AUTO
            else textwrap.fill(
                f"AGENT is {AUTO}, which chooses one for you and takes its flags, or MODULE:NAME of your own, or "
                f"one of {', '.join(BUILT_IN)}. Name one to see its flags too.",
                100,
            )
        )
    return "\n\n".join([*parts, *(describe_flags(title, each) for title, each in sections.items() if each)])
