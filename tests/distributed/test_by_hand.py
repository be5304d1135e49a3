"""`troupe replay`, `troupe learner` and `troupe actor`, each a process of its own."""

import contextlib
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from kit import ROOT, Background, flags, latest, small, summary_of, train_small, wait_until
from namespaces import hosts

from troupe.cluster import control
from troupe.experiments import resume
from troupe.experiments.storage.checkpoints import newest_checkpoint
from troupe.replay.reverb import messages
from troupe.replay.reverb.client import Client
from troupe.runtime import references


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


def test_a_run_learns_across_hosts_in_any_order_and_outlasts_a_network_cut(start):
    with hosts(4) as (server_host, learner_host, *actor_hosts):
        address = f"{server_host.address}:8000"
        actors = [start("actor", "--replay", address, "--allow", "toys", prefix=host.prefix) for host in actor_hosts]
        learner = start(
            *learner_words("dqn", address, timeout=20, exploration_fraction=1e-5), prefix=learner_host.prefix
        )
        server = start("replay", "--open-server", prefix=server_host.prefix)
        learner.until(lambda: latest("actors/connected") == 2 and latest("episode_return") > 6)
        server_host.set_link("down")
        time.sleep(7)
        steps = latest("steps")
        server_host.set_link("up")
        learner.until(lambda: latest("steps") > steps + 2000 and latest("actors/connected") == 2)
        actors[0].process.terminate()
        learner.until(lambda: latest("actors/connected") == 1)
        learner.process.terminate()
        assert [learner.wait(10), actors[1].wait(30), server.wait(30)] == [143, 0, 0]
    assert "no authentication" in server.output


def test_a_default_server_refuses_other_hosts_and_ends_when_unused(start):
    with hosts(2) as (own, other):
        server = start("replay", "--wait", "10", prefix=own.prefix)
        server.until(lambda: "listening" in server.output)

        def connect(host, address):
            program = f"import socket; socket.create_connection(('{address}', 8000), 10)"
            return subprocess.run([*host.prefix, sys.executable, "-c", program], capture_output=True, text=True).stderr

        assert connect(own, "127.0.0.1") == ""
        assert "ConnectionRefusedError" in connect(other, own.address)
        assert server.wait(60) == 1
        assert "no run has used this server" in server.output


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


def test_actors_and_items_that_do_not_fit_are_refused(start, replay):
    learner = start(*learner_words("impala", replay.address, env="toys:DependsOnTheProcess"))
    unlisted = start("actor", "--replay", replay.address)
    different = start("actor", "--replay", replay.address, "--allow", "toys", TOY_ACTIONS="3")
    assert (unlisted.wait(), different.wait()) == (1, 1)
    assert "add --allow toys" in unlisted.output
    assert "action is Discrete(2, start=5) in the run, but Discrete(3, start=5) in toys:Depends" in different.output

    with contextlib.closing(Client(replay.address, 20)) as client:
        messages.send(client, control.RUN, messages.receive(client, control.RUN)[0] | {"version": "9.9"})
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


def test_one_process_trains_and_resumes_on_a_server_run_by_hand(replay):
    train_small("dqn", replay=replay.address, n_step=1, out="run")
    resume("run", steps=1600, quiet=True)
    assert (latest("replay/size"), summary_of("run")["eval_return"]) == (1600, 8)


def test_the_slurm_script_saves_when_only_it_is_signalled(tmp_path):
    script = re.search(r"```sh\n(#!/bin/bash.*?)```", (ROOT / "docs/distributed.md").read_text(), re.DOTALL)[1]
    assert "--gpus=1" in script and '--index "$SLURM_PROCID"' in script
    small_run = shlex.join(["impala", *flags(small("impala", steps=10**8, log_every=200))])
    script = script.replace("impala --env my_envs:Maze", small_run).replace("my_envs", "toys")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        script = script.replace("$(hostname)", "127.0.0.1").replace("8000", str(probe.getsockname()[1]))
    Path("job").write_text('srun() { shift 2; SLURM_PROCID=0 "$@"; }\n' + script.replace(" --open-server", ""))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    job = subprocess.Popen(
        ["bash", "job"], env=os.environ | {"SCRATCH": str(tmp_path), "PATH": path}, start_new_session=True
    )
    try:
        wait_until(lambda: latest("learner_steps"))
        job.terminate()
        job.wait(60)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
    saved = newest_checkpoint(Path("run/checkpoints")).read("training")["learner"]
    assert saved["counts"][0] >= latest("learner_steps")
