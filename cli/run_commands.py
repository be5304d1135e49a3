"""Defines the commands that start a run, or one of its roles. They import JAX only when they run."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from ..cluster.learner_rank import LearnerRank
from ..configs.catalog import canonical_name
from ..configs.layers import Layer, file_layers
from ..configs.run import RunConfig
from ..configs.settings import setting
from ..experiments.storage.run_folder import RunFolder
from ..experiments.training.invocation import Invocation
from ..experiments.training.launch import restart, start
from ..experiments.training.settings import settle_resumed, settle_run
from ..runtime.addresses import addresses_in
from ..runtime.errors import TroupeError


@dataclass(frozen=True, kw_only=True)
class Command:
    """A command's fields are its own flags. Calling it with its positional words and a run's settings runs it."""

    usage: ClassVar[str] = ""  # its positional words
    takes: ClassVar[Literal["nothing", "run", "agent"]] = "nothing"  # whose settings are flags too

    def __call__(self, words: list[str], settings: Layer) -> None:
        raise NotImplementedError


def _report(result: Any) -> None:
    earned = result.eval_return
    score = "" if earned is None else f", evaluation return {earned:.{2 if abs(earned) < 10 else 1}f}"
    score += f" ({result.eval_cut_episodes} of its episodes cut at eval_max_steps)" if result.eval_cut_episodes else ""
    score += "" if result.estimated_return is None else f", estimated return {result.estimated_return:.4g}"
    steps = f"{result.env_steps:,} steps and " if result.env_steps else ""
    print(f"{steps}{result.learner_steps:,} updates in {result.train_seconds:.1f} s{score}. Saved in {result.folder}")
    if result.verdict:
        print(result.verdict)


@dataclass(frozen=True, kw_only=True)
class Train(Command):
    """Train an agent."""

    usage = "AGENT"
    takes = "agent"
    out: str | None = setting(None, "The run folder; by default a new one under runs/.")
    config: str | None = setting(None, "A YAML file of settings. Flags override it.")
    quiet: bool = setting(False, "Show no progress.")

    def __call__(self, words: list[str], settings: Layer) -> None:
        layers = [*file_layers(self.config), settings]
        _report(start(words[0], layers, self.out, Invocation(self.quiet, owns_process=True, plays_at_random=True)))


@dataclass(frozen=True, kw_only=True)
class _MayBeOneOfSeveral(Command):
    """A command that may start one of several learners."""

    index: int = setting(0, "This process's place among --learners that are started by hand.", at_least=0)
    coordinator: str | None = setting(None, "HOST:PORT at which the one with --index 0 listens for the others.")

    def rank(self, run: RunConfig) -> LearnerRank | None:
        if self.index >= run.learners:
            raise TroupeError(f"--index counts from 0, so it must be below --learners, which is {run.learners}.")
        if run.learners == 1:
            return None
        if not self.coordinator:
            raise TroupeError(
                "several learners must find each other. Add --coordinator HOST:PORT, on the first's host."
            )
        return LearnerRank(self.index, addresses_in(self.coordinator, name="--coordinator")[0])

    def follow(self, run: RunConfig, config: Any, rank: LearnerRank) -> None:
        from ..experiments.distributed.learner_supervisor import follow_by_hand

        print(follow_by_hand(run, config, rank))


@dataclass(frozen=True, kw_only=True)
class Resume(_MayBeOneOfSeveral):
    """Go on from a run's last checkpoint, also with other hyperparameters."""

    usage = "DIR"
    takes = "run"
    quiet: bool = setting(False, "Show no progress.")
    learner_only: bool = setting(False, "Start no actors, as `troupe learner` does.")

    def __call__(self, words: list[str], settings: Layer) -> None:
        if not self.learner_only and (self.index or self.coordinator):
            raise TroupeError(
                "--index and --coordinator are for learners that are started by hand. Add --learner-only."
            )
        run, config = settle_resumed(RunFolder(words[0]), settings)
        if self.learner_only and run.actor_threads:
            raise TroupeError("this run's actors are threads of its learner. Leave out --learner-only.")
        rank = self.rank(run) if self.learner_only else None
        if rank and rank.index:
            return self.follow(run, config, rank)
        invocation = Invocation(
            self.quiet, starts_actors=not self.learner_only, owns_process=True, plays_at_random=True, rank=rank
        )
        _report(restart(words[0], settings, invocation))


@dataclass(frozen=True, kw_only=True)
class Replay(Command):
    """Run a Reverb server for a learner and actors that are started by hand."""

    port: int = setting(8000, "The port; 0 picks a free one.", at_least=0, at_most=65535)
    key: str | None = setting(
        None, "A file from `troupe key`. The server then lets in its holders alone, from any host."
    )
    open_server: bool = setting(False, "Let other hosts reach the server even without a key.")
    out: str | None = setting(None, "Keep replay's checkpoints in this folder, for `troupe resume`.")
    wait: float = setting(600.0, "Seconds without a run after which the server ends.", above=0)

    def __call__(self, words: list[str], settings: Layer) -> None:
        from ..cluster.hosted_server import host_server

        host_server(self.port, self.open_server, self.key, self.out, self.wait)


@dataclass(frozen=True, kw_only=True)
class Learner(Train, _MayBeOneOfSeveral):
    """Train with a server and actors that are started by hand."""

    def __call__(self, words: list[str], settings: Layer) -> None:
        layers = [Layer({"actors": 1}), *file_layers(self.config), settings]
        run, config = settle_run(canonical_name(words[0]), layers)
        if run.server_address is None:
            raise TroupeError("a learner needs the address of `troupe replay`: add --replay HOST:PORT.")
        layers.append(Layer({"actors": max(run.actors, 1)}))
        if (rank := self.rank(run)) and rank.index:
            return self.follow(run, config, rank)
        _report(
            start(
                words[0],
                layers,
                self.out,
                Invocation(self.quiet, False, owns_process=True, plays_at_random=True, rank=rank),
            )
        )


@dataclass(frozen=True, kw_only=True)
class Actor(Command):
    """Act for the run on a server. It may join or leave at any time."""

    replay: tuple[str, ...] = setting((), "HOST:PORT of `troupe replay`: the first shard's, or every shard's.")
    key: str | None = setting(None, "The file from `troupe key` that the server has.")
    allow: tuple[str, ...] = setting((), "Modules that the run may name, for its environment, agent or network.")
    index: int | None = setting(
        None, "This actor's place among the run's, which sets R2D2's ε; by default random.", at_least=0
    )
    wait: float = setting(600.0, "Seconds to wait for the server and the learner.", above=0)
    accelerator: bool = setting(False, "Run the policy on this host's accelerator, unless it is small.")

    def __call__(self, words: list[str], settings: Layer) -> None:
        if not self.replay:
            raise TroupeError("an actor needs the address of `troupe replay`: add --replay HOST:PORT.")
        addresses = addresses_in(self.replay)
        from ..cluster.roles import act_by_hand

        print(act_by_hand(addresses, self.key, self.allow, self.index, self.wait, self.accelerator))


@dataclass(frozen=True, kw_only=True)
class Key(Command):
    """Make a key, with which a run's servers let only its own processes in."""

    usage = "FILE"

    def __call__(self, words: list[str], settings: Layer) -> None:
        from ..runtime import keys

        keys.Key.make().write(words[0])
        print(f"The key is in {words[0]}. Give it to every role with --key, and keep it from everyone else.")
