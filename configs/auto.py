"""`auto` chooses an agent and its settings from a task's spaces and its budget of steps.

The fewer the steps, the more computing each one gets. docs/benchmarks.md has the measurements behind each rule.
"""

from typing import Any, NamedTuple

AUTO = "auto"
CANDIDATES = ("ppo", "dqn", "sac", "xqc", "iql", "bc")
_FEW_STEPS, _MANY_STEPS = 50_000, 500_000
_UPDATES, _BATCH = 80_000, 128  # DQN and SAC make so many in a run, which takes about a minute on one core
_PPO_BATCH = 1024  # steps


class Task(NamedTuple):
    """What `auto` knows of a task. If the environment makes its own batch, its spaces are not looked at."""

    steps: int
    is_discrete: bool = False
    is_bounded_box: bool = False
    is_bounded: bool = False  # in all its continuous parts, of which there may be none
    has_pictures: bool = False  # large enough to need deep convolutions
    is_game: bool = False
    is_batch: bool = False
    is_dataset: bool = False
    has_rewards: bool = True
    needs_replay: bool = False  # for hindsight or demonstrations
    has_core: bool = False  # the user has asked for memory
    num_envs: int | None = None  # if the user has set it


class Choice(NamedTuple):
    agent: str
    reason: str
    settings: dict[str, Any]


def choose(task: Task) -> Choice:
    if task.is_dataset:
        return _for_a_dataset(task)
    can_replay = task.is_bounded and not (task.is_game or task.is_batch or task.has_core)
    if not task.needs_replay and (task.steps > _MANY_STEPS or not can_replay):
        return _ppo(task)
    steps = f"{task.steps:,} steps"
    if task.is_bounded_box and task.steps <= _FEW_STEPS and not task.has_pictures:
        return Choice("xqc", f"the actions are continuous, and it learns the most from as few as {steps}", {})
    agent, kind = ("dqn", "are discrete") if task.is_discrete else ("sac", "are not one discrete choice")
    settings: dict[str, Any] = {}
    if task.steps > _FEW_STEPS:
        samples_per_insert = max(round(_BATCH * _UPDATES / task.steps), 8)
        settings = {"num_envs": 4, "samples_per_insert": samples_per_insert}
    if task.has_pictures:
        settings |= {"batch_size": 32, "samples_per_insert": 8, "learning_rate": 3e-4, "hidden_sizes": [256]}
        settings |= {"replay_size": 100_000} | ({} if task.is_discrete else {"share_torso": True, "random_shift": 4})
    return Choice(agent, f"the actions {kind}, and with {steps} there is time to replay each one often", settings)


def _for_a_dataset(task: Task) -> Choice:
    if not task.has_rewards:
        return Choice("bc", "the dataset has no rewards that differ, so its actions can only be imitated", {})
    if not (task.is_discrete or task.is_bounded_box):
        return Choice("bc", "no other offline agent takes such actions", {})
    return Choice("iql", "the dataset has rewards, by which it can prefer the better actions", {})


def _ppo(task: Task) -> Choice:
    if task.is_game:
        reason = "other agents change as they learn, which suits fresh steps better than replay"
    elif task.is_batch:
        reason = "the environment steps a whole batch at once, so its steps are cheap"
    elif task.has_core:
        reason = "a recurrent core is cheapest to train on fresh steps"
    elif not task.is_bounded:
        reason = "an action has no bounds, which the agents with replay need"
    else:
        reason = f"{task.steps:,} steps are many, so each should be cheap"
    settings: dict[str, Any] = {"entropy_cost": 0.01} if task.is_game else {}
    if task.num_envs:
        settings["sequence_length"] = max(_PPO_BATCH // task.num_envs // 8, 2) * 8  # so that minibatches divide it
    if task.has_pictures:
        settings |= {
            "hidden_sizes": [512],
            "activation": "relu",
            "learning_rate": 2.5e-4,
            "epochs": 4,
            "minibatches": 4,
        }
        settings |= {"entropy_cost": 0.01 * task.is_discrete}
    return Choice("ppo", reason, settings)
