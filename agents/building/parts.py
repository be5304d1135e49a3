"""Makes an agent's table, learner, actors and policy, for Troupe's loops and for users' own."""

import itertools
import secrets
from collections.abc import Sequence

import numpy as np

from ...actors.actor import Actor
from ...actors.compiled_policy import CompiledPolicy
from ...actors.serving import ServingActor
from ...actors.trained_policy import TrainedPolicy
from ...actors.variables import RemoteVariables, VariableClient
from ...actors.writer import StepWriter
from ...configs.settings import whole_number
from ...environments.host.step_reader import StepReader
from ...learners.device_feed import DeviceFeed
from ...learners.feed import Feed
from ...learners.learner import Learner, LearnerSettings
from ...replay.device.table import DeviceTable
from ...replay.reverb import messages
from ...replay.reverb.client import Client
from ...replay.reverb.hosts import OwnServers, RunningServers
from ...replay.reverb.server import server_starter
from ...replay.table_specs import MAIN
from ...replay.tables import Table
from ...runtime.addresses import addresses_in
from ...runtime.clocks import Stopwatch
from ...runtime.errors import TroupeError, suggestion
from ...runtime.forks import refuse_if_forked
from ...runtime.keys import Key
from ...runtime.seeds import Stream
from ...runtime.users_code import showing_users_frames
from ..addons.extra_experience import DEMONSTRATIONS
from .plan import Plan
from .policies import compile_policy, deploy

_SECONDS_BETWEEN_FETCHES = 0.05


class Parts:
    """`build` returns this. Each method makes a new part, and each new actor has a seed of its own.

    `config` is the agent's settled config, `spec` the environment's, and `agent` the `Agent` that they gave.
    """

    def __init__(self, plan: Plan, stopwatch: Stopwatch | None = None, is_from_an_instance: bool = False) -> None:
        self.is_from_an_instance = is_from_an_instance
        self.plan, self._run = plan, plan.run
        self.agent, self.config, self.spec = plan.agent, plan.config, plan.spec
        self.stopwatch = stopwatch or Stopwatch()
        self._actors_made = itertools.count()

    def table(self, where: str = "memory") -> Table:
        """Open replay in `memory`, on a new `reverb` server, or on the one at `HOST:PORT`, and insert any dataset.

        At an address, it joins the table that another process has made from the same agent and settings, or has
        `troupe replay` make it. Shards' addresses have commas between them.
        """
        run, tables = self._run, self.plan.tables
        if where == "memory":
            if run.replay_shards > 1:
                raise TroupeError("`memory` replay has no shards. Use parts.table('reverb').")
            tables.check_fits(on_reverb=False)
            return self.fill(tables.in_memory((run.seed, Stream.REPLAY)))
        if where == "reverb":
            tables.check_fits(on_reverb=True)
            key = Key.read(run.key)
            start = server_starter(run.open_server, key)
            return self.fill(tables.on(OwnServers(start, run.replay_shards, run.timeout, key), joinable=True))
        addresses = addresses_in(where, suggestion(where, ["memory", "reverb", "HOST:PORT"]))
        host = RunningServers(addresses, run.timeout, Key.read(run.key), run.timeout, tables.marker)
        return self.fill(tables.on(host, joinable=True))

    @showing_users_frames
    def learner(self, table: Table, *, shared: bool = True) -> Learner:
        """Make a learner that samples `table`. If `shared`, it publishes its parameters at the table's address."""
        refuse_if_forked()
        self._check_table(table)
        run, policy, step = self._run, self.agent.policy, self.plan.step
        is_shared = shared and table.address is not None
        settings = LearnerSettings(
            seed=(run.seed, Stream.LEARNER),
            total_steps=run.steps,
            is_offline=self.plan.data is not None,
            acting_groups=policy.groups,
            acting_copy="targets" if policy.uses_targets else "params",
            publishes=is_shared and not self.plan.peers.index,
        )
        learner = Learner(step, self._feed(table, is_shared), settings, self.stopwatch)
        learner.publish()
        return learner

    def variables(self, source: Learner | str, *, period: float | None = None) -> VariableClient:
        """Make a client of a learner, or of the one that shares its parameters at `HOST:PORT`.

        An automatic actor fetches at most every `period` seconds: by default always, or 20 times a second by address.
        """
        if isinstance(source, Learner):
            return VariableClient(source, self.plan.layouts, period or 0.0)
        if not isinstance(source, str):
            raise TroupeError(
                f"variables come from a learner, or from its table's address as HOST:PORT, not {source!r:.60}. "
                "A table in memory has no address."
            )
        client = Client(addresses_in(source)[0], self._run.timeout, Key.read(self._run.key))
        client.wait_for(
            lambda tables: messages.PARAMETERS in tables and tables[messages.PARAMETERS].size,
            self._run.timeout,
            "no learner shared its parameters there. Make the learner first, or build with a longer timeout.",
        )
        period = _SECONDS_BETWEEN_FETCHES if period is None else period
        return VariableClient(RemoteVariables(client, messages.PARAMETERS), self.plan.layouts, period)

    @showing_users_frames
    def actor(
        self,
        variables: Learner | VariableClient | str,
        table: Table | None = None,
        *,
        num_envs: int | None = None,
        index: int = 0,
        seed: int | Sequence[int] | None = None,
        automatic: bool = True,
    ) -> Actor:
        """Make an actor for one environment, or for batches of `num_envs`. Without a table, it keeps nothing.

        `index` is its place among the `actors` given to `build`, which sets R2D2's ε. By default no two actors
        share a seed. If not `automatic`, it waits for `actor.variables.update()` and `actor.flush()`.
        """
        refuse_if_forked()
        count = None if num_envs is None else whole_number(num_envs, "num_envs", 1)
        writer = self.writer(table)
        policy = self._acting_policy(variables, table, count or 1, index, seed)
        return Actor(policy, self._client(variables), writer, self._reader(count), self._run.steps, automatic)

    @showing_users_frames
    def serving_actor(
        self,
        variables: Learner | VariableClient | str,
        table: Table | None = None,
        *,
        max_episodes: int = 10_000,
        index: int = 0,
        seed: int | Sequence[int] | None = None,
    ) -> ServingActor:
        """Make an actor for clients that come and go, with up to `max_episodes` open. The rest is as for `actor`."""
        refuse_if_forked()
        most = whole_number(max_episodes, "max_episodes", 1)
        self.writer(table)  # This refuses a wrong table now, and not at the first episode.
        policy, client = self._acting_policy(variables, table, 1, index, seed), self._client(variables)
        return ServingActor(
            policy,
            client,
            lambda: Actor(policy, client, self.writer(table), self._reader(None), self._run.steps, True),
            most,
        )

    def writer(self, table: Table | None) -> StepWriter:
        # Cuts an actor's steps into the items of each table.
        adders = {}
        if table is not None:
            self._check_table(table)
            if self.plan.data:
                raise TroupeError("this table holds a dataset, and takes no more steps. Leave out `table`.")
            makers = {MAIN: self.agent.table.adder} | {name: s.adder for name, s in self.agent.side_tables.items()}
            adders = {name: make(self.agent.table.items) for name, make in makers.items() if make}
        return StepWriter(table, adders, self.plan.blank_step)

    @showing_users_frames
    def policy(self, learner: Learner) -> TrainedPolicy:
        """Return the learner's policy as it is now, without exploration, like the one that `load_policy` gives."""
        refuse_if_forked()
        if not isinstance(learner, Learner):
            raise TroupeError(f"a policy comes from a learner, not from {learner!r:.60}.")
        return deploy(self.agent, self.spec, learner.evaluation_vectors(), self._run.seed)

    def fill(self, table: Table) -> Table:
        # Inserts the dataset or the demonstrations, unless the table has them from a checkpoint.
        if self.plan.data and not table.size():
            table.insert_trusted(self.plan.data.training, env_steps=0)
        if (shown := self.plan.demonstrations) and table[DEMONSTRATIONS].size() < shown.size:
            table[DEMONSTRATIONS].insert_trusted(shown, env_steps=0)
        return table

    def _feed(self, table: Table, is_shared: bool) -> Feed | DeviceFeed:
        plan, step = self.plan, self.plan.step
        batches, seed = step.schedule.batches_per_call, (self._run.seed, Stream.REPLAY)
        if isinstance(table, DeviceTable) and not plan.is_compiled:
            return DeviceFeed(table, step.devices, plan.batch_rows, batches, seed, self.stopwatch)
        max_lag = self._run.max_policy_lag if is_shared and table.pace.consumes else None
        max_lag = plan.policy_lag * step.updates_per_call if table.spec.on_policy else max_lag
        return Feed(table, batches, step.items_per_batch, self.agent.side_tables, max_lag, plan.peers)

    def _acting_policy(
        self,
        variables: Learner | VariableClient | str,
        table: Table | None,
        width: int,
        index: int,
        seed: int | Sequence[int] | None,
    ) -> CompiledPolicy:
        if seed is None:  # another process's actors cannot be counted
            is_local = isinstance(variables, Learner) or table is None or table.address is None
            seed = next(self._actors_made) if is_local and not isinstance(variables, str) else secrets.randbits(32)
        seeds = seed if isinstance(seed, Sequence) else [whole_number(seed, "seed", 0)]
        actors = max(self._run.actors, 1)
        rank = (index % actors + actors * np.arange(width)) / max(actors * width - 1, 1)
        stream = (self._run.seed, *seeds, Stream.POLICY)
        return compile_policy(self.agent, self.spec, "exploring", rank, stream, self.stopwatch, debug=self.plan.debug)

    def _client(self, variables: Learner | VariableClient | str) -> VariableClient:
        return variables if isinstance(variables, VariableClient) else self.variables(variables)

    def _reader(self, count: int | None) -> StepReader:
        return StepReader(self.spec, count, "the actor", info_keys=self._run.info)

    def _check_table(self, table: Table) -> None:
        if not isinstance(table, Table):
            raise TroupeError(f"this needs a table from parts.table(), not {table!r:.60}.")
        tables = self.plan.tables
        specs = {name: (each.spec.items, each.spec.sampling) for name, each in table.by_name.items()}
        wanted = {name: (spec.items, spec.sampling) for name, spec in tables.specs.items()}
        if specs != wanted or table.packer.describe() != tables.packer().describe():
            raise TroupeError("this table is for another agent, or other settings or spaces. Use parts.table().")
