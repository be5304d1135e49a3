"""The fields of a run that do not depend on its agent."""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal

from ..runtime.errors import TroupeError, suggestion
from .settings import setting

# A user's agent may have a field of its own by one of these names, which no run had at first. It then keeps it.
YIELDING_FIELDS = (
    "observation_keys",
    "action_masks",
    "uint8",
    "info",
    "callbacks",
    "eval_env_args",
    "eval_sample",
    "init_from",
)
READING_FIELDS = ("observation_keys", "action_masks", "uint8", "info")  # they shape the networks or the items


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """The settings that every run has."""

    agent: str = setting("", "The agent's name, or MODULE:NAME of your own.")
    env: str | None = setting(None, "A gymnasium or suite id, MODULE:ID, or MODULE:FACTORY.")
    env_args: dict[str, Any] = setting({}, "Keyword arguments of the environment.")
    observation_keys: tuple[str, ...] = setting((), "Parts of the observation to keep, as in image or arm/angle.")
    action_masks: Literal["auto", "ignore"] = setting("auto", "Whether to honour an environment's action masks.")
    uint8: Literal["auto", "pixels", "codes"] = setting(
        "auto", "What uint8 observations hold; auto tells by the first observation.", before="pixels"
    )
    info: tuple[str, ...] = setting((), "Keys of the environment's info to log, and to give losses as batch.info.")
    env_workers: int = setting(0, "Subprocesses among which each actor spreads its environments.", at_least=0)
    env_timeout: float = setting(300.0, "Seconds before an environment in another process counts as hung.", above=0)
    dataset: str | None = setting(None, "Learn offline from this Minari id or folder, or .npz file.")
    steps: int = setting(100_000, "Environment steps in all; learner steps when offline.", at_least=1)
    seed: int = setting(0, "Seed of everything random.", at_least=0)
    init_from: str | None = setting(None, "Start from all that fits of this run's networks and statistics.")
    devices: int = setting(1, "Devices across which the learner splits each batch.", at_least=1, at_most=1024)
    replay: str | None = setting(None, "memory, reverb or HOST:PORT; by default memory, or reverb with actors.")
    overlap: bool = setting(True, "In one process, act while the learner updates, unless strictly on-policy.")

    log_every: int | None = setting(None, "Steps between rows of metrics; by default 1% of the run.", at_least=1)
    loggers: tuple[str, ...] = setting(("tensorboard",), "Beside metrics.jsonl: tensorboard, wandb, MODULE:NAME.")
    callbacks: tuple[str, ...] = setting((), "MODULE:NAME of each callback(run, row), which sees every row.")
    eval_every: int | None = setting(
        None, "Steps between evaluations; by default 10% of the run; 0 for the end only.", at_least=0
    )
    eval_episodes: int = setting(10, "Episodes in an evaluation; 0 for no evaluation at all.", at_least=0)
    eval_env_args: dict[str, Any] = setting({}, "Arguments of evaluation's environments, on top of env_args.")
    eval_sample: bool = setting(False, "Evaluate with actions drawn as actors do, in place of the best.")
    eval_max_steps: int = setting(10_000, "Cut an evaluation episode at this length.", at_least=1)
    target_return: float | None = setting(None, "Stop once an evaluation's mean return reaches this.")
    checkpoint_seconds: float = setting(300.0, "Seconds of training between checkpoints.", above=0)
    keep_checkpoints: int = setting(3, "Checkpoints to keep; each also holds the best policy so far.", at_least=1)

    actors: int = setting(0, "Actor processes; with 0, one process acts and learns.", at_least=0)
    launcher: Literal["local", "ray"] = setting("local", "What starts the actors and the evaluator.")
    max_restarts: int = setting(3, "Restarts in a row of one actor before the run stops.", at_least=0)
    max_policy_lag: int = setting(64, "Drop queued items made more updates ago than this.", at_least=0)
    timeout: float = setting(20.0, "Seconds of silence after which the server or learner counts as dead.", at_least=1)
    open_server: bool = setting(False, "Let other hosts reach the Reverb server, which has no authentication.")
    ray_address: str | None = setting(None, "A Ray cluster to join; by default, start a private one.")
    ray_resources: dict[str, dict[str, float]] = setting(
        {}, "Ray resources for `actor` and `evaluator`, as in {actor: {CPU: 2}}."
    )

    def __post_init__(self) -> None:
        if self.replay not in (None, "memory", "reverb"):
            check_address(str(self.replay), suggestion(self.replay, ["memory", "reverb", "HOST:PORT"]))
        if self.actors and self.replay == "memory":
            raise TroupeError("actors in other processes cannot reach `memory` replay. Use --replay reverb.")
        if self.actors and self.dataset:
            raise TroupeError("a run on a dataset has no actors. Leave out --actors.")
        if self.info and self.dataset:
            raise TroupeError(
                f"info is not read from datasets, so a loss could not get '{self.info[0]}'. Leave out --info."
            )
        if (self.eval_env_args or self.eval_sample) and self.env is None:
            raise TroupeError("eval_env_args and eval_sample are for evaluation, which needs --env.")
        if self.launcher == "ray" and not self.actors:
            raise TroupeError("--launcher ray needs the number of actors: add --actors N.")
        if self.target_return is not None and not self.eval_period:
            raise TroupeError(
                "target_return needs periodic evaluation: give --env, with eval_every and eval_episodes above 0."
            )
        if unknown := sorted(self.ray_resources.keys() - {"actor", "evaluator"}):
            role = unknown[0]
            raise TroupeError(f"ray_resources has no role '{role}'.{suggestion(role, ['actor', 'evaluator'])}")

    @property
    def log_period(self) -> int:
        return self.log_every or max(self.steps // 100, 1)

    @property
    def eval_period(self) -> int:
        if not self.evaluates:
            return 0
        return max(self.steps // 10, 1) if self.eval_every is None else self.eval_every

    @property
    def evaluates(self) -> bool:
        return self.env is not None and self.eval_episodes > 0

    def for_evaluation(self) -> "RunConfig":
        return replace(self, env_args=self.env_args | self.eval_env_args)

    @property
    def uses_reverb(self) -> bool:
        return self.actors > 0 or self.replay not in (None, "memory")

    @property
    def server_address(self) -> str | None:
        """The address of a server that the user runs, if any."""
        return None if self.replay in (None, "memory", "reverb") else self.replay


def check_address(address: str, advice: str = "") -> None:
    match = re.fullmatch(r"(?:[\w.-]+|\[[0-9a-fA-F:]+\]):(\d{1,5})", address)
    if not match or not 0 < int(match[1]) < 65536:
        raise TroupeError(f"replay '{address}' is not a HOST:PORT address.{advice}")
