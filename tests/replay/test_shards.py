"""Several servers behave as one table. These have a key, so every call here also passes through TLS."""

import contextlib
import functools

import numpy as np
import pytest
import scipy.stats
from numbered_items import FRAMES, VECTORS, assert_same, numbered, plan_of

from troupe.replay import Prioritized, Queue, Uniform
from troupe.replay.items import select
from troupe.replay.reverb.hosts import OwnServers
from troupe.replay.reverb.server import Server
from troupe.replay.reverb.servers import Servers, labels
from troupe.replay.reverb.writer import Writer
from troupe.runtime.keys import Key

KEY = Key.make()


@pytest.fixture(scope="module")
def processes():
    with contextlib.ExitStack() as closing:
        yield [closing.enter_context(contextlib.closing(Server(key=KEY))) for _ in range(3)]


@pytest.fixture
def hosts(processes, tmp_path_factory):
    """Makes hosts of one, two or three shards, all on the same three processes."""

    def host(count):
        made = OwnServers(functools.partial(next, iter(processes)), count, 60, KEY, tmp_path_factory.mktemp("[a]*"))
        made.close = lambda: None
        return made

    return host


@pytest.fixture
def sharded(hosts):
    with contextlib.ExitStack() as closing:

        def make(count, sampling, spec=VECTORS, **options):
            closing.close()
            return closing.enter_context(plan_of(sampling, spec).on(hosts(count), **options))

        yield make


def put_on_shard(table, shard, items, priorities):
    with contextlib.closing(Writer(table.servers.shards[shard], "items")) as writer:
        writer.write(table.packer, table.packer.pack(items), priorities)
        assert writer.flush(60)


def assert_drawn_with(table, chances):
    """In small batches, so that it matters how each is shared out. Of a million runs, about one fails by chance."""
    samples = []
    for _ in range(150):
        table.prefetch(64)
        samples.append(table.sample(64))
    numbers = np.stack([sample.items.action for sample in samples[3:]])  # the first were asked for before any change
    np.testing.assert_allclose([sample.probabilities for sample in samples[3:]], chances[numbers])
    for part in (numbers, numbers[:, :16]):  # a call's first batch is as good as the rest
        counts = np.bincount(part.ravel(), minlength=len(chances))
        assert scipy.stats.chisquare(counts, chances * part.size).pvalue > 1e-7
    from_the_first = (numbers < 4).sum(axis=1)  # varies from batch to batch as it would in one table
    share = chances[:4].sum()
    assert from_the_first.var() == pytest.approx(64 * share * (1 - share), rel=0.7)


@pytest.mark.parametrize("exponent", [0, 0.7])
def test_sampling_over_unequal_shards_matches_one_table(sharded, exponent):
    table = sharded(3, Prioritized(300, 1, 1, exponent) if exponent else Uniform(300, 1, 1))
    priorities = np.concatenate([[9.0, 3, 6, 12], np.linspace(0.5, 2, 26), np.full(10, 4.0)])
    put_on_shard(table, 0, numbered(0, 4), priorities[:4])
    put_on_shard(table, 1, numbered(4, 30), priorities[4:30])
    assert_drawn_with(table, priorities[:30] ** exponent / (priorities[:30] ** exponent).sum())

    put_on_shard(table, 2, numbered(30, 40), priorities[30:])
    sample = table.sample(2000)
    changed, places = np.unique(sample.items.action, return_index=True)
    priorities[changed] = 1.0 + changed % 7
    table.update_priorities(sample.keys[places], priorities[changed])
    assert_drawn_with(table, priorities**exponent / (priorities**exponent).sum())


def test_writes_fill_the_shards_evenly_and_the_oldest_items_go(sharded):
    table = sharded(2, Uniform(320, 1, 1))
    for start in range(0, 1000, 25):
        table.insert(numbered(start, start + 25))
    assert table.size() == 320
    assert set(table.sample(8000).items.action.tolist()) == set(range(680, 1000))


def test_a_sharded_queue_gives_each_item_once(sharded):
    table = sharded(3, Queue())
    table.insert(numbered(0, 900))
    numbers = np.concatenate([table.sample(300).items.action for _ in range(3)])
    assert (sorted(numbers.tolist()), table.size(), table.can_sample(1)) == (list(range(900)), 0, False)


def test_all_shards_keep_one_ratio_even_if_one_has_all_the_priority(sharded):
    table = sharded(2, Prioritized(100_000, 64, 4, 1.0), items_per_call=64)
    put_on_shard(table, 1, numbered(0, 1), np.array([1e9]))
    inserted = sampled = 0
    for _ in range(6):
        while table.confirm(wait=0.3):  # an actor, until it is held back
            table.insert_trusted(numbered(1, 33), 32)
            inserted += 32
        assert 0 < inserted - 64 - sampled / 4 <= 192
        while table.can_sample(64, wait=0.3):
            assert not table.sample(64).items.action.any()
            sampled += 64
        assert -128 <= inserted - 64 - sampled / 4 <= 0
    assert sampled > 3000


def test_parameters_do_not_share_a_connection_with_items(sharded):
    table = sharded(1, Queue(), items_per_call=1)
    table.insert_trusted(numbered(0, 10), 10)
    assert not table.confirm(wait=0.2)
    table.servers.shards[0].close()
    table.publish(b"newest")
    assert table.servers.control.get("acting") == [b"newest"]


def test_replay_resumes_whole_on_any_number_of_shards(sharded):
    sampling = Prioritized(300, 1, 1, 1.0)
    table = plan_of(sampling, FRAMES).in_memory([0])
    table.insert(numbered(0, 200, FRAMES), 1.0)
    table.insert(numbered(200, 240, FRAMES), 5.0)
    for shards in (2, 3, 3, 1):
        table.save("saved")
        table = sharded(shards, sampling, FRAMES)
        table.restore("saved")
        sizes = [client.table("items").size for client in table.servers.shards]
        assert sum(sizes) == 240 and max(sizes) - min(sizes) < 12
        sample = table.sample(100)
        assert_same(sample.items, select(numbered(0, 240, FRAMES), sample.items.action))
        np.testing.assert_allclose(sample.probabilities, np.where(sample.items.action < 200, 1, 5) / 400)


def test_shards_of_different_runs_or_out_of_order_are_refused(processes, tmp_path, refused):
    places = [("one", 0), ("one", 1), ("other", 1)]
    first, second, stranger = (
        process.serve(labels(run, shard, 2), tmp_path / f"{run}-{shard}")
        for process, (run, shard) in zip(processes, places, strict=True)
    )

    def check(*addresses):
        with contextlib.closing(Servers(addresses, 60, KEY)) as servers:
            servers.check_labels()

    check(first, second)
    with refused(f"{first} and {stranger}", "different runs"):
        check(first, stranger)
    with refused("shard 1 of 2", "given as 0 of 2"):
        check(second, first)
    with refused("shard 0 of 2", "given as 0 of 1"):
        check(first)
