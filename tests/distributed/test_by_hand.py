"""`troupe replay`, `troupe learner` and `troupe actor`, each a process of its own."""

import contextlib
import json
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
from kit import Background, flags, latest, small, summary_of, train_small
from namespaces import hosts

from troupe.experiments import resume
from troupe.replay.reverb import messages
from troupe.replay.reverb.client import Client
from troupe.runtime import references
from troupe.runtime.keys import Key


def learner_words(agent, address, **settings):
    return [
        "learner",
        agent,
        *flags(small(agent, **{"steps": 10**8, "log_every": 200, "timeout": 8} | settings)),
        "--replay",
        address,
        "--out",
        "run",
    ]


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:
        yield lambda *words, **options: stack.enter_context(Background(*words, **options))


@pytest.fixture
def replay(start):
    server = start("replay", "--port", "0", "--out", "saved")
    server.address = server.until(lambda: re.search(r"127.0.0.1:\d+", server.output))[0]
    return server


@contextlib.contextmanager
def cluster(start, agent, actors, delay=0.0, **settings):
    """Two shards, two learners and the actors, each on a host of its own, started in the worst order."""
    Key.make().write("key")
    with hosts(4 + actors, delay) as every:
        addresses = [f"{host.address}:8000" for host in every[:2]]
        joining = ["actor", "--key", "key", "--allow", "toys", "--replay"]
        acting = [start(*joining, *addresses[: 1 + n % 2], prefix=host.prefix) for n, host in enumerate(every[4:])]
        settings |= {"actors": actors, "learners": 2, "key": "key", "coordinator": f"{every[2].address}:8001"}
        words = learner_words(agent, ",".join(addresses), timeout=40, **settings)
        learners = [start(*words, "--index", index, prefix=every[2 + index].prefix) for index in (1, 0)][::-1]
        servers = [start("replay", "--key", "key", "--out", "saved", prefix=host.prefix) for host in every[:2]]
        yield every, servers, learners, acting


@pytest.mark.slow
def test_a_run_learns_across_hosts_lets_only_key_holders_in_and_outlasts_a_cut_and_a_lost_shard(start):
    settings = {"prioritized": True, "exploration_fraction": 1e-5, "checkpoint_seconds": 3}
    with cluster(start, "dqn", 1, **settings) as (every, servers, (leader, follower), (actor,)):
        leader.until(lambda: latest("episode_return") > 6 and list(Path("run/checkpoints").glob("*/replay")))

        Key.make().write("other")
        command = [*every[-1].prefix, sys.executable, "-c", STRANGER, f"{every[0].address}:8000"]
        strangers = subprocess.run(command, capture_output=True, text=True, timeout=200)
        assert json.loads(strangers.stdout) == {"none": [], "other": [], "key": ["read", "write"]}, strangers.stderr
        assert "lets only holders of its key in" in strangers.stderr and "has another key" in strangers.stderr

        every[0].set_link("down")
        time.sleep(4)
        every[0].set_link("up")
        servers[1].descendants("server_main")[0].kill()
        leader.until(lambda: latest("replay/restarts") == 1)
        steps = latest("steps")
        leader.until(lambda: latest("steps") > steps + 1000)
        assert latest("replay/samples_per_insert") == pytest.approx(8, rel=0.3)
        assert re.search(r"shard 1 at .* It goes on from checkpoint 0+\d+: replay holds [\d,]+ items", leader.output)

        secret = Key.read("key").secret.splitlines()[1]
        roles = [leader, follower, actor, *servers]
        commands = [" ".join(each.cmdline()) for role in roles for each in role.descendants()]
        follower.process.terminate()
        assert [role.wait(60) for role in roles] == [143, 0, 0, 0, 0]
    assert "troupe resume run" in leader.output
    files = [path.read_bytes() for path in [*Path("run").rglob("*"), *Path().glob("*.log")] if path.is_file()]
    assert not any(secret.encode() in each for each in [*files, *map(str.encode, commands)])


STRANGER = """
import contextlib, json, sys
from troupe.replay.reverb.client import Client
from troupe.runtime import TroupeError
from troupe.runtime.keys import Key

managed = {}
for name in ("none", "other", "key"):
    client, managed[name] = Client(sys.argv[1], 10, Key.read(None if name == "none" else name)), []
    with contextlib.suppress(TroupeError):
        managed[name] += ["read"] * len(client.get("run"))
    with contextlib.suppress(TroupeError):
        client.put("evaluating", b"mine")
        managed[name] += ["write"]
    try:
        client.wait_for(bool, 100, "it never answered")
    except TroupeError as error:
        print(error, file=sys.stderr)
print(json.dumps(managed))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "settings"),
    [("dqn", {"prioritized": True, "batch_size": 64, "steps": 640}), ("impala", {"steps": 1200})],
)
def test_two_shards_two_learners_and_two_actors_learn_over_20_ms_wires(start, agent, settings):
    """Each update waits for several trips, so the run makes few updates, and takes large steps."""
    with cluster(start, agent, 2, 0.02, learning_rate=0.02, **settings) as (_, servers, learners, actors):
        assert [each.wait() for each in [*learners, *servers, *actors]] == [0] * 6
    summary = summary_of("run")
    assert summary["eval_return"] == 8
    assert f"after {summary['learner_steps']:,} updates" in learners[1].output


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_when_one_learner_dies_the_other_ends_and_the_run_resumes(start, victim):
    with cluster(start, "impala", 1, checkpoint_seconds=1) as (_, servers, learners, (actor,)):
        learners[0].until(lambda: latest("learner_steps") and list(Path("run/checkpoints").glob("[0-9]*")))
        learners[victim].process.kill()
        assert all(role.wait(90) for role in [learners[1 - victim], actor, *servers])
    assert f"learner {victim} has died" in learners[1 - victim].output
    alone = {"actors": 0, "learners": 1, "replay": "reverb", "key": None}
    assert resume("run", steps=latest("steps") + 2000, quiet=True, **alone).eval_return == 8


def test_a_default_server_refuses_other_hosts_and_ends_when_unused(start):
    with hosts(2) as (own, other):
        server = start("replay", "--wait", "5", prefix=own.prefix)
        server.until(lambda: "listening" in server.output)

        def connect(host, address):
            program = f"import socket; socket.create_connection(('{address}', 8000), 10)"
            command = [*host.prefix, sys.executable, "-I", "-S", "-c", program]
            return subprocess.run(command, capture_output=True, text=True).stderr

        assert connect(own, "127.0.0.1") == ""
        assert "ConnectionRefusedError" in connect(other, own.address)
        assert server.wait(60) == 1
        assert "no run has used this server" in server.output


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["server", "learner"])
def test_when_the_server_or_learner_dies_the_rest_end_with_the_cause(start, replay, victim):
    roles = {"server": replay, "learner": start(*learner_words("impala", replay.address))}
    roles["actor"] = start("actor", "--replay", replay.address, "--allow", "toys")
    roles["learner"].until(lambda: latest("learner_steps"))
    roles.pop(victim).process.kill()
    for role in roles.values():
        assert role.wait(30) == 1
        assert re.search(f"error: .*{victim}.*died", role.output)
        assert "Traceback" not in role.output


@pytest.mark.slow
def test_actors_and_items_that_do_not_fit_are_refused(start, replay):
    learner = start(*learner_words("impala", replay.address, env="toys:DependsOnTheProcess"))
    unlisted = start("actor", "--replay", replay.address)
    different = start("actor", "--replay", replay.address, "--allow", "toys", TOY_ACTIONS="3")
    assert (unlisted.wait(), different.wait()) == (1, 1)
    assert "add --allow toys" in unlisted.output
    assert "action is Discrete(2, start=5) in the run, but Discrete(3, start=5) in toys:Depends" in different.output

    with contextlib.closing(Client(replay.address, 20)) as client:
        messages.send(client, messages.RUN, messages.receive(client, messages.RUN)[0] | {"version": "9.9"})
        newer = start("actor", "--replay", replay.address, "--allow", "toys")
        assert newer.wait() == 1
        assert f"uses Troupe 9.9, but this actor has {messages.version()}" in newer.output
        client.put("items", b"short")
    assert (learner.wait(30), replay.wait(30)) == (1, 1)
    assert "an item of 5 bytes" in learner.output
    assert "the learner failed" in replay.output


def test_an_allowed_module_is_no_way_into_those_that_it_imports(monkeypatch, refused):
    monkeypatch.setattr(references, "_allowed", ("toys",))
    assert references.resolve("toys:Counter").__name__ == "Counter"
    with refused("--allow os"):
        references.resolve("toys:os.getcwd")


@pytest.mark.slow
def test_one_process_trains_and_resumes_on_a_server_run_by_hand(replay):
    train_small("dqn", replay=replay.address, n_step=1, out="run")
    resume("run", steps=1600, quiet=True)
    assert (latest("replay/size"), summary_of("run")["eval_return"]) == (1600, 8)


@pytest.mark.slow
def test_shards_that_resume_in_another_order_are_refused_and_lose_nothing(start, refused):
    servers = [start("replay", "--port", "0", "--out", f"saved-{shard}") for shard in range(2)]
    addresses = [each.until(lambda each=each: re.search(r"127.0.0.1:\d+", each.output))[0] for each in servers]
    train_small("dqn", replay=addresses, n_step=1, out="run")
    with refused("has saved shard 1, but was given as 0"):
        resume("run", steps=400, replay=addresses[::-1], quiet=True)
    with refused("only 1 of the run's 2 shards"):
        resume("run", steps=400, replay=addresses[0], quiet=True)
    resume("run", steps=400, replay=addresses, quiet=True)
    assert latest("replay/size") == 400


@pytest.mark.slow
def test_an_open_server_without_a_key_warns_and_refuses_a_key(start):
    with hosts(2) as (own, other):
        server = start("replay", "--open-server", prefix=own.prefix)
        server.until(lambda: "listening" in server.output)
        Key.make().write("key")
        actor = start("actor", "--replay", f"{own.address}:8000", "--key", "key", prefix=other.prefix)
        assert actor.wait(60) == 1
    assert "no authentication" in server.output and "has no key" in actor.output
