"""One contract for both back ends."""

import contextlib
import json
import subprocess
import sys

import numpy as np
import pytest
from kit import ROOT
from numbered_items import FRAMES, VECTORS, assert_same, numbered, packer_for, plan_of

from troupe.replay import Prioritized, Queue, Trajectory, Transition, Transitions, Uniform
from troupe.replay.adders import WindowAdder
from troupe.replay.items import concatenate, select
from troupe.replay.reverb.hosts import OwnServers
from troupe.replay.reverb.install import server_python
from troupe.replay.reverb.server import Server


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    """One server process for all of these tests, under a path that Reverb would take for a pattern."""
    with contextlib.closing(OwnServers(Server, 1, 60, None, tmp_path_factory.mktemp("p[lr=3]*{a,b}") / "root")) as host:
        stop, host.close = host.close, lambda: None
        yield host
        stop()


@pytest.fixture
def reverb_table(host):
    with contextlib.ExitStack() as closing:

        def make(sampling, spec=VECTORS, **options):
            closing.close()
            return closing.enter_context(plan_of(sampling, spec).on(host, **options))

        yield make


@pytest.fixture(params=["memory", "reverb"])
def table_of(request):
    if request.param == "reverb":
        return request.getfixturevalue("reverb_table")
    return lambda sampling, spec=VECTORS: plan_of(sampling, spec).in_memory([0])


@pytest.mark.parametrize("spec", [VECTORS, FRAMES], ids=["vectors", "frames"])
def test_a_queue_gives_each_item_once_in_order(table_of, spec):
    table = table_of(Queue(), spec)
    table.insert(numbered(0, 5, spec))
    first = table.sample(3).items
    table.insert(numbered(5, 300, spec))
    assert_same(concatenate([first, table.sample(290).items]), numbered(0, 293, spec))
    assert table.size() == 7


def test_a_queue_keeps_its_own_copy_of_what_a_user_inserts():
    table, items = plan_of(Queue()).in_memory([0]), numbered(0, 3)
    table.insert(items)
    items.observation[:] = 0
    assert_same(table.sample(3).items, numbered(0, 3))


def test_a_uniform_table_samples_its_newest_items_evenly(table_of):
    table = table_of(Uniform(10, 1, 1))
    table.insert(numbered(0, 7))
    table.insert(numbered(7, 25))
    sample = table.sample(5000)
    assert table.size() == 10
    assert_same(sample.items, select(numbered(0, 25), sample.items.action))
    np.testing.assert_allclose(np.bincount(sample.items.action) / 5000, [0] * 15 + [0.1] * 10, atol=0.03)
    np.testing.assert_allclose(sample.probabilities, 0.1)


def test_priorities_set_how_often_items_come_and_stale_keys_do_nothing(table_of):
    table = table_of(Prioritized(3, 1, 1, priority_exponent=0.5))
    table.insert(numbered(0, 3))
    sample = table.sample(200)
    table.insert(numbered(3, 4), priority=25.0)
    table.update_priorities(sample.keys, np.array([1e6, 1.0, 16.0])[sample.items.action])
    sample, expected = table.sample(5000), np.array([0, 0.1, 0.4, 0.5])
    np.testing.assert_allclose(np.bincount(sample.items.action) / 5000, expected, atol=0.04)
    np.testing.assert_allclose(sample.probabilities, expected[sample.items.action], rtol=1e-6)


def test_importance_weights_peak_at_one_and_anneal():
    sampling, probabilities = Prioritized(3, 1, 1, importance_exponent=0.5), np.array([[0.1, 0.4]])
    np.testing.assert_allclose(sampling.weights(probabilities, progress=0.0), [[1, 0.5]])
    np.testing.assert_allclose(sampling.weights(probabilities, progress=1.0), [[1, 0.25]])


def test_an_item_of_another_shape_is_refused(table_of, refused):
    with refused("observation", "(2, 3)", "(2, 2)"):
        table_of(Queue()).insert(numbered(0, 2)._replace(observation=np.zeros((2, 3))))


def test_saved_items_come_back_with_each_frame_stored_once(table_of, tmp_path):
    sampling = Prioritized(200, 1, 1, priority_exponent=1.0)
    table = table_of(sampling, FRAMES)
    for start in range(0, 300, 10):
        table.insert(numbered(start, start + 10, FRAMES), priority=1.0 if start < 200 else 3.0)
    table.save(tmp_path / "saved")
    stored = sum(file.stat().st_size for file in (tmp_path / "saved").rglob("*") if file.is_file())
    assert 200 * 84 * 84 < stored < 1.15 * 200 * 84 * 84
    table = table_of(sampling, FRAMES)
    table.restore(tmp_path / "saved")
    sample = table.sample(50)
    assert table.size() == 200
    assert_same(sample.items, select(numbered(0, 300, FRAMES), sample.items.action))
    np.testing.assert_allclose(sample.probabilities, np.where(sample.items.action < 200, 1, 3) / 400)


OFFICIAL_CLIENT = """
import json, sys, numpy, reverb
client = reverb.Client(sys.argv[1])
print(json.dumps([sample.data[0].tobytes().hex() for sample in client.sample("items", 3, emit_timesteps=False)]))
client.insert(numpy.zeros(int(sys.argv[2]), numpy.uint8), {"items": 1.0})
"""


def test_the_official_client_reads_what_an_adder_wrote_and_we_read_its_items(reverb_table, refused):
    table, packer, made = reverb_table(Queue()), packer_for(VECTORS), numbered(0, 4)
    flags = np.zeros(4, bool)
    steps = Trajectory(*made[:4], flags, flags, made.next_observation, made.extras, (), made.version)
    table.insert(WindowAdder(Transitions(n_step=2, discount=0.5)).add(select(steps, (slice(None), None))))
    command = [server_python(), "-c", OFFICIAL_CLIENT, table.address, str(packer.row_bytes)]
    printed = subprocess.run(command, capture_output=True, check=True, timeout=300).stdout
    rows = np.frombuffer(bytes.fromhex("".join(json.loads(printed))), packer.row_type)
    assert rows["reward"].tolist() == [0, 2, 5]
    assert rows["next_observation"].tolist() == [[2, 0], [3, -1], [4, -2]]
    table.sampled = 3
    assert table.sample(1).items.reward.tolist() == [0]
    table.servers.control.put("items", b"short")
    with refused("5 bytes", f"have {packer.row_bytes}"):
        table.sample(1)
    assert "tensorflow" not in sys.modules


OFFICIAL_DATASET = """
import runpy, sys, numpy
items = runpy.run_path(sys.argv[1])["read"](sys.argv[2], 3)
numpy.savez("read.npz", **{name: [item[name] for item in items] for name in items[0]})
"""


@pytest.mark.slow
def test_the_example_reads_whole_items_by_the_tables_signature(reverb_table):
    table, made = reverb_table(Queue(), FRAMES), numbered(5, 8, FRAMES)
    table.insert(made)
    assert table.size() == 3
    command = [server_python(), "-c", OFFICIAL_DATASET, ROOT / "examples/official_dataset.py", table.address]
    subprocess.run(command, check=True, timeout=300)
    read = np.load("read.npz")
    assert_same(
        Transition(**{name: read.get(name) for name in made._fields} | {"extras": {"odd": read["extras['odd']"]}}), made
    )


@pytest.mark.parametrize("saved_in", ["memory", "reverb"])
def test_a_rate_limited_table_is_restored_level_from_an_unlimited_one(reverb_table, saved_in):
    sampling = Uniform(1000, 10, 4)
    table = reverb_table(sampling) if saved_in == "reverb" else plan_of(sampling).in_memory([0])
    table.insert(numbered(0, 500))
    table.save("saved")
    table = reverb_table(sampling, items_per_call=8)
    table.restore("saved")
    assert len(table.servers.control.get("items", 1000, wait=0.5)) == 2 * (8 + 4)


def test_both_back_ends_keep_the_same_pace_and_never_block(table_of, refused):
    table = table_of(Uniform(100, 10, 2.5))
    with refused("table of 0", "can_sample"):
        table.sample(1)
    table.insert(numbered(0, 13))
    assert (table.can_sample(7), table.can_sample(8), table.inserts_missing(20)) == (True, False, 5)
    table.sample(5)
    table.save("saved")
    table.insert(numbered(0, 50))
    table.restore("saved")
    assert (table.size(), table.can_sample(2), table.can_sample(3)) == (13, True, False)
    queue = table_of(Queue())
    with refused("4 items from a table of 3"):
        queue.insert(numbered(0, 3))
        queue.sample(4)
    queue.close()
    with refused("has been closed"):
        queue.insert(numbered(0, 3))
