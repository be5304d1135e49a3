"""The fields of a run that do not depend on its agent."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from ..runtime.addresses import addresses_in, check_key_file
from ..runtime.errors import TroupeError, suggestion
from .settings import setting

Which = Literal["last", "best"] | int  # of a run's policies; a number is the step of a kept checkpoint
RAY_ROLES = ("actor", "evaluator", "learner", "server")
EXPERIENCE_FIELDS = ("hindsight", "demonstrations", "demonstration_share", "expert")
READING_FIELDS = ("observation_keys", "action_masks", "uint8", "info")  # they shape the networks or the items
GAME_FIELDS = (
    "teams",
    "fixed_teams",
    "agent_ids",
    "central_value",
    "mixer",
    "opponents",
    "opponent_period",
    "planning",
)


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """The settings that every run has."""

    agent: str = setting("")
    """The agent's name, or MODULE:NAME of your own."""
    env: str | None = setting(None)
    """A gymnasium or suite id, MODULE:ID, or MODULE:FACTORY."""
    preset: Literal["cpu", "accelerator", "none"] = setting("cpu")
    """The machine whose presets to use, if the environment has one; accelerator also wants many cores."""
    env_args: dict[str, Any] = setting({})
    """Keyword arguments of the environment."""
    observation_keys: tuple[str, ...] = setting(())
    """Parts of the observation to keep, as in image or arm/angle."""
    action_masks: Literal["auto", "ignore"] = setting("auto")
    """Whether to honour an environment's action masks."""
    uint8: Literal["auto", "pixels", "codes"] = setting("auto", before="pixels")
    """What uint8 observations hold; auto tells by the first observation."""
    stack_axes: dict[str, int] = setting({})
    """PART=AXIS of each image that is a stack of the latest frames, as in observation=0. It saves memory."""
    info: tuple[str, ...] = setting(())
    """Keys of the environment's info to log, and to give losses as batch.info."""
    randomize: str | None = setting(None)
    """MODULE:FUNCTION that draws a JAX environment's parameters, or task for Playground's own."""
    randomize_per: Literal["episode", "environment"] = setting("episode")
    """How long a draw of parameters lasts."""
    env_workers: int = setting(0, at_least=0, at_most=1024)
    """Subprocesses among which each actor spreads its environments."""
    env_timeout: float = setting(300.0, above=0)
    """Seconds before an environment in another process or thread counts as hung."""
    dataset: str | None = setting(None)
    """Learn offline from this Minari id or folder, or .npz file."""
    hindsight: int = setting(0, at_least=0, at_most=1000)
    """Replay each step with this many goals that its episode went on to reach."""
    demonstrations: str | None = setting(None)
    """A dataset to learn from beside the agent's own steps."""
    demonstration_share: float = setting(0.5, above=0, below=1)
    """Share of each batch that demonstrations give."""
    expert: str | None = setting(None)
    """A dataset for the add-on gail or sqil to imitate. It needs no rewards."""
    steps: int = setting(100_000, at_least=1)
    """Environment steps in all; learner steps when offline."""
    seed: int = setting(0, at_least=0)
    """Seed of everything random."""
    deterministic: bool = setting(False)
    """Make the seed fix the result on a GPU too, which can be slower."""
    debug: bool = setting(False)
    """Run losses and the policy without compiling, and stop at a value that is not finite."""
    init_from: str | None = setting(None)
    """Start from all that fits of this run's networks and statistics."""
    init_checkpoint: Which = setting("last")
    """With init_from: last, best, or the step of a kept checkpoint."""
    devices: int = setting(1, at_least=1, at_most=1024)
    """Devices across which the learner splits each batch."""
    replay: str | tuple[str, ...] | None = setting(None)
    """memory, reverb, or each shard's HOST:PORT; by default memory, or reverb with actors."""
    replay_shards: int = setting(1, at_least=1, at_most=1024)
    """Reverb servers to start, each with a part of replay."""
    overlap: bool = setting(True)
    """In one process, act while the learner updates, unless strictly on-policy."""

    teams: dict[str, tuple[str, ...]] = setting({})
    """NAME=PATTERN of the agents that share parameters; by default those with equal spaces."""
    fixed_teams: dict[str, str | dict[str, Any]] = setting({})
    """TEAM=random, TEAM=RUN or TEAM=MODULE:FUNCTION, for teams that do not learn."""
    agent_ids: bool | None = setting(None)
    """Show each agent of a team which it is; by default unless they take turns."""
    central_value: bool = setting(False)
    """Let critics read the game's state, or else every agent's observation."""
    mixer: Literal["none", "vdn", "qmix"] = setting("none")
    """Have DQN or PQN learn one value for a whole team."""
    average_rewards: bool = setting(False)
    """Let a mixer learn from the mean of rewards that differ within a team."""
    opponents: int = setting(0, at_least=0, at_most=100)
    """Earlier selves to keep, against which half of all games are played."""
    opponent_period: float = setting(0.05, above=0, at_most=1)
    """Share of the run between copies to those opponents."""
    planning: bool = setting(False)
    """Give the policy the state and step function of its environment in JAX."""

    log_every: int | None = setting(None, at_least=1)
    """Steps between rows of metrics; by default 1% of the run."""
    loggers: tuple[str, ...] = setting(("tensorboard",))
    """Beside metrics.jsonl: tensorboard, wandb, MODULE:NAME."""
    callbacks: tuple[str, ...] = setting(())
    """MODULE:NAME of each callback(run, row), which sees every row."""
    eval_every: int | None = setting(None, at_least=0)
    """Steps between evaluations; by default 10% of the run; 0 for the end only."""
    eval_episodes: int = setting(10, at_least=0, at_most=1_000_000)
    """Episodes in an evaluation; 0 for no evaluation at all."""
    eval_env_args: dict[str, Any] = setting({})
    """Arguments of evaluation's environments, on top of env_args."""
    eval_sample: bool = setting(False)
    """Evaluate with actions drawn as actors do, in place of the best."""
    eval_max_steps: int = setting(10_000, at_least=1)
    """Cut an evaluation episode at this length."""
    target_return: float | None = setting(None)
    """Stop once an evaluation's mean return reaches this."""
    checkpoint_seconds: float = setting(300.0, above=0)
    """Seconds of training between checkpoints."""
    keep_checkpoints: int = setting(3, at_least=1)
    """Checkpoints to keep; each also holds the best policy so far."""

    actors: int = setting(0, at_least=0, at_most=10_000)
    """Actor processes, or threads with --replay memory; with 0, the run acts itself."""
    learners: int = setting(1, at_least=1, at_most=1024)
    """Learner processes, which split each batch."""
    parameter_period: float | None = setting(None, at_least=0)
    """Seconds between an actor's fetches of parameters; by default 0.001 for each actor."""
    launcher: Literal["local", "ray"] = setting("local")
    """What starts the other processes."""
    max_restarts: int = setting(3, at_least=0)
    """Restarts in a row of one process before the run stops."""
    max_policy_lag: int = setting(64, at_least=0)
    """Drop queued items made more updates ago than this."""
    timeout: float = setting(20.0, at_least=1)
    """Seconds of silence after which the server or learner counts as dead."""
    key: str | None = setting(None)
    """A file from `troupe key`. Reverb then lets in its holders alone, from any host."""
    open_server: bool = setting(False)
    """Let other hosts reach the Reverb server even without a key."""
    ray_address: str | None = setting(None)
    """A Ray cluster to join; by default, start a private one."""
    ray_resources: dict[str, dict[str, float]] = setting({})
    """Ray resources for each actor, evaluator, learner and server, as in {actor: {CPU: 2}}."""

    def __post_init__(self) -> None:
        if isinstance(self.replay, tuple):
            object.__setattr__(self, "replay", ",".join(self.replay) or None)
        if self.learners > 1 and not self.actors:
            raise TroupeError("several learners need actors: add --actors N. In one process, use --devices.")
        self._check_servers()
        if self.deterministic and self.uses_reverb:
            raise TroupeError(
                "--deterministic cannot hold with Reverb, whose sampling has no seed. Use --replay memory."
            )
        if self.randomize and self.dataset:
            raise TroupeError("randomize is for the environments of training, and a run on a dataset has none.")
        if self.randomize_per != RunConfig.randomize_per and not self.randomize:
            raise TroupeError("randomize_per does nothing without a randomiser. Add --randomize.")
        if self.init_checkpoint != RunConfig.init_checkpoint and not self.init_from:
            raise TroupeError("init_checkpoint does nothing without a run to start from. Add --init-from.")
        if self.opponent_period != RunConfig.opponent_period and not self.opponents:
            raise TroupeError("opponent_period does nothing without opponents. Add --opponents N.")
        if self.average_rewards and self.mixer == "none":
            raise TroupeError("average_rewards does nothing without a mixer. Add --mixer vdn or --mixer qmix.")
        if self.actors and self.dataset:
            raise TroupeError("a run on a dataset has no actors. Leave out --actors.")
        if self.dataset and (self.hindsight or self.demonstrations):
            raise TroupeError("hindsight and demonstrations go beside online steps, and a run on a dataset has none.")
        if self.expert and (self.dataset or self.hindsight or self.demonstrations):
            raise TroupeError("with --expert, a run makes its own rewards online, so it takes no other data or goals.")
        if self.demonstration_share != RunConfig.demonstration_share and not self.demonstrations:
            raise TroupeError("demonstration_share does nothing without demonstrations. Add --demonstrations.")
        if self.info and (self.dataset or self.demonstrations):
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
        if unknown := sorted(self.ray_resources.keys() - set(RAY_ROLES)):
            raise TroupeError(f"ray_resources has no role '{unknown[0]}'.{suggestion(unknown[0], RAY_ROLES)}")

    def _check_servers(self) -> None:
        addresses = self.server_addresses
        if self.replay == "memory" and (self.launcher == "ray" or self.learners > 1):
            others = "learners" if self.learners > 1 else "Ray's actors"
            raise TroupeError(f"{others} are processes, which cannot reach `memory` replay. Use --replay reverb.")
        if self.replay_shards > 1 and self.replay == "memory":
            raise TroupeError("`memory` replay has no shards. Use --replay reverb.")
        if addresses and self.replay_shards not in (1, len(addresses)):
            raise TroupeError(
                f"replay_shards is {self.replay_shards}, but --replay names {len(addresses)}. "
                "Give an address for each shard, or --replay-shards 1 to go by the addresses."
            )
        if addresses and "server" in self.ray_resources:
            raise TroupeError("Ray cannot place servers that are already running. Use --replay reverb.")
        check_key_file(self.key or "")

    @property
    def log_period(self) -> int:
        return self.log_every or max(self.steps // 100, 1)

    @property
    def eval_period(self) -> int:
        return self.period_of_scores if self.evaluates else 0

    @property
    def period_of_scores(self) -> int:
        """The steps between evaluations, or between the estimates that take their place without an environment."""
        if not self.eval_episodes:
            return 0
        return max(self.steps // 10, 1) if self.eval_every is None else self.eval_every

    @property
    def evaluates(self) -> bool:
        return self.env is not None and self.eval_episodes > 0

    @property
    def needs_world_state(self) -> bool:
        sources = [each["config"] for each in self.fixed_teams.values() if isinstance(each, dict)]
        return self.central_value or self.mixer == "qmix" or any(each["central_value"] for each in sources)

    def without_data(self) -> "RunConfig":
        return replace(self, dataset=None, demonstrations=None, demonstration_share=RunConfig.demonstration_share)

    def for_evaluation(self) -> "RunConfig":
        return replace(self, env_args=self.env_args | self.eval_env_args, randomize=None, randomize_per="episode")

    @property
    def actor_threads(self) -> int:
        return self.actors if self.replay == "memory" else 0

    @property
    def actor_processes(self) -> int:
        return self.actors - self.actor_threads

    @property
    def uses_reverb(self) -> bool:
        return self.actor_processes > 0 or self.replay_shards > 1 or self.replay not in (None, "memory")

    @property
    def server_address(self) -> str | None:
        """The addresses of servers that the user runs, if any, with commas between them."""
        return None if self.replay in (None, "memory", "reverb") else str(self.replay)

    @property
    def server_addresses(self) -> list[str]:
        hint = suggestion(self.replay, ["memory", "reverb", "HOST:PORT"])
        return addresses_in(self.server_address, hint) if self.server_address else []

    @property
    def shards(self) -> int:
        return len(self.server_addresses) or self.replay_shards

    @property
    def has_learner_processes(self) -> bool:
        """Whether its learners are processes of their own, which can be started again."""
        return self.learners > 1 or (self.launcher == "ray" and not self.ray_resources.keys() <= {"actor", "evaluator"})

    @property
    def seconds_between_fetches(self) -> float:
        return self.actors / 1000 if self.parameter_period is None else self.parameter_period
