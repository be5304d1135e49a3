"""Each command: its own flags, and the call beneath it. Imports wait until a command runs."""

import contextlib
import json
import sys
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from ..cluster.seats import Seat
from ..configs.catalog import BUILT_IN
from ..configs.layers import Layer, file_layers, presets_of
from ..configs.run import RunConfig
from ..configs.settings import setting
from ..experiments.invocation import Invocation
from ..experiments.launch import restart, settle_resumed, settle_run, start
from ..experiments.storage.run_folder import RunFolder
from ..runtime.addresses import addresses_in
from ..runtime.errors import TroupeError


@dataclass(frozen=True, kw_only=True)
class Command:
    usage: ClassVar[str] = ""  # its positional words
    takes: ClassVar[Literal["nothing", "run", "agent"]] = "nothing"  # which config fields are flags too

    def __call__(self, words: list[str], settings: Layer) -> None:
        raise NotImplementedError


def _count_episodes(result: Any) -> str:
    return f"{result.episodes} episode" + ("" if result.episodes == 1 else "s")


def _report(result: Any) -> None:
    score = "" if result.eval_return is None else f", evaluation return {result.eval_return:.1f}"
    steps = f"{result.env_steps:,} steps and " if result.env_steps else ""
    print(f"{steps}{result.learner_steps:,} updates in {result.train_seconds:.1f} s{score}. Saved in {result.folder}")


@dataclass(frozen=True, kw_only=True)
class Train(Command):
    """Train an agent."""

    usage = "AGENT"
    takes = "agent"
    out: str | None = setting(None, "The run folder; by default a new one under runs/.")
    config: str | None = setting(None, "A YAML file of settings. Flags override it.")
    quiet: bool = setting(False, "Show no progress.")

    def __call__(self, words: list[str], settings: Layer) -> None:
        _report(
            start(words[0], [*file_layers(self.config), settings], self.out, Invocation(self.quiet, owns_process=True))
        )


@dataclass(frozen=True, kw_only=True)
class _MayBeOneOfSeveral(Command):
    index: int = setting(0, "This process's place among --learners that are started by hand.", at_least=0)
    coordinator: str | None = setting(None, "HOST:PORT at which the one with --index 0 listens for the others.")

    def seat(self, run: RunConfig) -> Seat | None:
        if self.index >= run.learners:
            raise TroupeError(f"--index counts from 0, so it must be below --learners, which is {run.learners}.")
        if run.learners == 1:
            return None
        if not self.coordinator:
            raise TroupeError(
                "several learners must find each other. Add --coordinator HOST:PORT, on the first's host."
            )
        return Seat(self.index, addresses_in(self.coordinator, name="--coordinator")[0])

    def follow(self, run: RunConfig, config: Any, seat: Seat) -> None:
        from ..cluster.following import follow
        from ..runtime import keys

        print(follow(run, config, seat, keys.Key.read(run.key)))


@dataclass(frozen=True, kw_only=True)
class Resume(_MayBeOneOfSeveral):
    """Go on from a run's last checkpoint."""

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
        seat = self.seat(run) if self.learner_only else None
        if seat and seat.index:
            return self.follow(run, config, seat)
        _report(
            restart(words[0], settings, Invocation(self.quiet, not self.learner_only, owns_process=True, seat=seat))
        )


@dataclass(frozen=True, kw_only=True)
class _UsesPolicy(Command):
    usage = "DIR"
    checkpoint: Literal["last", "best"] = setting("last", "Which of the run's policies to use.")


@dataclass(frozen=True, kw_only=True)
class _Plays(_UsesPolicy):
    seed: int = setting(0, "Seed of the episodes.", at_least=0)
    env: str | None = setting(None, "Another environment with the same spaces.")
    env_args: dict[str, Any] | None = setting(None, "Arguments of the environment, in place of the run's.")


@dataclass(frozen=True, kw_only=True)
class Eval(_Plays):
    """Play episodes with a run's policy."""

    episodes: int = setting(10, "Episodes to play.", at_least=1)
    max_steps: int | None = setting(
        None, "Cut an episode at this length; by default the run's eval_max_steps.", at_least=1
    )
    sample: bool | None = setting(None, "Draw actions as actors do, in place of the best; by default as the run did.")
    json: bool = setting(False, "Print one JSON object and nothing else.")
    video: str | None = setting(None, "Film the episodes into this .mp4 or .gif file.")

    def __call__(self, words: list[str], settings: Layer) -> None:
        from ..experiments.results.loading import evaluate

        options = {name: value for name, value in vars(self).items() if name != "json"}
        with contextlib.redirect_stdout(sys.stderr):  # environments print too
            result = evaluate(words[0], **options)
        if self.json:
            summary = {name: getattr(result, name) for name in ("mean_return", "std_return", "episodes")}
            print(json.dumps(summary | result.info))
        else:
            print(f"return {result.mean_return:.1f} ± {result.std_return:.1f} over {_count_episodes(result)}")
            for name, mean in result.info.items():
                print(f"{name} {mean:.4g}")


@dataclass(frozen=True, kw_only=True)
class Record(_Plays):
    """Write a run's episodes as a dataset."""

    dataset: str | None = setting(None, "An .npz file, or a Minari id (NAME-v0) or folder.")
    episodes: int = setting(50, "Episodes to record.", at_least=1)
    random_fraction: float = setting(0.0, "Share of episodes played with random actions.", at_least=0, at_most=1)

    def __call__(self, words: list[str], settings: Layer) -> None:
        if self.dataset is None:
            raise TroupeError("where to? Add --dataset, with an .npz file or a Minari id.")
        from ..experiments.results.recording import record

        result = record(words[0], **vars(self))
        print(f"{_count_episodes(result)} of mean return {result.mean_return:.1f} written to {self.dataset}")


@dataclass(frozen=True, kw_only=True)
class Export(_UsesPolicy):
    """Write a run's policy as a file that needs only JAX, or as ONNX."""

    out: str | None = setting(None, "A .jax or .onnx file; by default policy.jax in the run folder.")

    def __call__(self, words: list[str], settings: Layer) -> None:
        from ..experiments.results.export import export_policy

        print(export_policy(words[0], self.out, checkpoint=self.checkpoint))


@dataclass(frozen=True, kw_only=True)
class _ReadsRuns(Command):
    usage = "DIR..."
    labels: list[str] = setting((), "A name for each folder. Folders with different names are kept apart.")


@dataclass(frozen=True, kw_only=True)
class Plot(_ReadsRuns):
    """Draw the learning curves of runs, or of folders of runs."""

    out: str = setting("curves.png", "The picture: .png, .svg or .pdf.")
    metric: str = setting("episode_return", "A key of metrics.jsonl, such as eval_return.")
    x: Literal["steps", "time", "updates"] = setting("steps", "The horizontal axis.")
    smooth: float = setting(0.0, "Width of a moving average, as a share of each line.", at_least=0, at_most=1)
    band: Literal["interval", "range", "none"] = setting("interval", "What is shaded across seeds.")
    title: str | None = setting(None, "A title for the figure.")

    def __call__(self, words: list[str], settings: Layer) -> None:
        from ..experiments.results.plotting import plot

        print(plot(words, **vars(self)))


@dataclass(frozen=True, kw_only=True)
class Compare(_ReadsRuns):
    """Rank groups of runs, with intervals and the chance that one beats another."""

    metric: str = setting("eval_return", "The key of metrics.jsonl or summary.json whose last value is the score.")
    score_ranges: dict[str, tuple[float, ...]] = setting(
        {}, "ENV=[LOW,HIGH], which count as 0 and 1 across environments; by default the lowest and highest score."
    )
    markdown: bool = setting(False, "Print the tables as Markdown.")
    json: bool = setting(False, "Print one JSON object and nothing else.")

    def __call__(self, words: list[str], settings: Layer) -> None:
        if self.json and self.markdown:
            raise TroupeError("choose one of --json and --markdown.")
        from ..experiments.results.comparing import compare

        found = compare(words, metric=self.metric, labels=self.labels, score_ranges=self.score_ranges)
        print(found.json() if self.json else found.markdown() if self.markdown else found)


@dataclass(frozen=True, kw_only=True)
class Sweep(Command):
    """Train several seeds, and search over settings. Run it again to go on."""

    usage = "AGENT"
    takes = "agent"
    out: str | None = setting(
        None, "The sweep's folder; by default one under sweeps/, named for agent and environment."
    )
    config: str | None = setting(None, "A YAML file of settings. Flags override it.")
    seeds: int = setting(3, "Runs for each trial, with seeds counting up from --seed.", at_least=1)
    search: dict[str, str | list[Any]] = setting({}, "FIELD=LOW..HIGH, FIELD=log:LOW..HIGH or FIELD=[A,B,C].")
    trials: int = setting(20, "Settings to try, when searching.", at_least=1)
    jobs: int | None = setting(None, "Runs at once; by default as many as cores and memory allow.", at_least=1)
    vectorize: bool | None = setting(
        None, "Run a trial's seeds as one program, on an environment in JAX; by default on an accelerator."
    )
    quiet: bool = setting(False, "Show no progress.")

    def __call__(self, words: list[str], settings: Layer) -> None:
        from ..experiments.sweeps.trials import run_sweep

        layers = [*file_layers(self.config), settings]
        print(
            run_sweep(
                words[0], layers, self.out, self.seeds, self.search, self.trials, self.quiet, self.jobs, self.vectorize
            )
        )


@dataclass(frozen=True, kw_only=True)
class List(Command):
    """Show the agents, the actions that they take, and their presets."""

    def __call__(self, words: list[str], settings: Layer) -> None:
        print(f"{'agent':8}{'learns':12}{'actions':32}presets")
        for name, entry in BUILT_IN.items():
            print(f"{name:8}{entry.learns:12}{entry.actions:32}" + f"\n{'':52}".join(presets_of(name)))
        print("\nEvery agent observes Box, Discrete, MultiDiscrete and MultiBinary, alone or in a Dict or Tuple.")
        print("'any' means those same spaces as actions.")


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
        layers = [*file_layers(self.config), settings]
        layers = [Layer({"actors": 1}), *layers]
        run, config = settle_run(words[0], layers)
        if run.server_address is None:
            raise TroupeError("a learner needs the address of `troupe replay`: add --replay HOST:PORT.")
        layers.append(Layer({"actors": max(run.actors, 1)}))
        if (seat := self.seat(run)) and seat.index:
            return self.follow(run, config, seat)
        _report(start(words[0], layers, self.out, Invocation(self.quiet, False, owns_process=True, seat=seat)))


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

    def __call__(self, words: list[str], settings: Layer) -> None:
        if not self.replay:
            raise TroupeError("an actor needs the address of `troupe replay`: add --replay HOST:PORT.")
        addresses = addresses_in(self.replay)
        from ..cluster.roles import act_by_hand

        print(act_by_hand(addresses, self.key, self.allow, self.index, self.wait))


@dataclass(frozen=True, kw_only=True)
class Key(Command):
    """Make a key, with which a run's servers let only its own processes in."""

    usage = "FILE"

    def __call__(self, words: list[str], settings: Layer) -> None:
        from ..runtime import keys

        keys.Key.make().write(words[0])
        print(f"The key is in {words[0]}. Give it to every role with --key, and keep it from everyone else.")


COMMANDS: dict[str, type[Command]] = {
    command.__name__.lower(): command
    for command in (Train, Resume, Eval, Record, Export, Plot, Compare, Sweep, List, Replay, Learner, Actor, Key)
}
