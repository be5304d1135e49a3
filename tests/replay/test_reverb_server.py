import contextlib
import platform
import subprocess
import sys

import pytest

from troupe.replay import Queue
from troupe.replay.reverb import install, messages
from troupe.replay.reverb.client import Client
from troupe.replay.reverb.hosts import RunningServers, keep_checkpoint
from troupe.replay.reverb.server import Server
from troupe.replay.reverb.server_tables import ServerTable, items_table

INSTALL = """
import pathlib, sys
from troupe.replay.reverb import install
install._REQUIREMENTS = pathlib.Path("requirements.txt")
real = install._install
install._install = lambda *arguments: (print("built"), real(*arguments))
print(install.server_python())
"""


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TROUPE_CACHE", str(tmp_path / "cache"))


def test_runs_that_start_together_share_one_install(empty_cache, tmp_path):
    (tmp_path / "requirements.txt").write_text("six\n")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    outputs = [
        each.communicate(timeout=300)
        for each in [subprocess.Popen([sys.executable, "-c", INSTALL], **pipes) for _ in range(2)]
    ]
    assert sum("built" in out for out, _ in outputs) == 1
    assert any("Installing the Reverb server" in err for _, err in outputs)
    (python,) = {out.split()[-1] for out, _ in outputs}
    assert subprocess.run([python, "-c", "import six"]).returncode == 0


def test_another_platform_is_told_what_to_do(monkeypatch, refused):
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    with refused("x86-64", "arm64", "--replay memory"):
        install.server_python()


def test_a_missing_python_is_named(empty_cache, monkeypatch, refused):
    monkeypatch.setattr(install, "_PYTHON_VERSION", "3.99")
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    with refused("needs Python 3.99", "PATH"):
        install.server_python()


def test_no_network_on_first_use_is_named(empty_cache, monkeypatch, refused, tmp_path):
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    with refused("connect to the network", "--replay memory"):
        install.server_python()


def test_a_port_in_use_is_refused_and_a_dead_server_does_not_block(server, tmp_path, refused):
    server.serve([items_table(Queue())], tmp_path / "root")
    with contextlib.closing(Server()) as second:
        client = Client(second.serve([items_table(Queue())], tmp_path / "other"), timeout=5)
        client.put("items", b"kept")
        second.port = server.port
        with refused(str(server.port), "in use"):
            second.serve([items_table(Queue())], tmp_path / "other")
        second.restart()
        second.process.kill()
        second.process.wait()
        with refused("no answer"):
            client.put("items", b"lost")
        assert second.death() == "was killed by SIGKILL"


def test_only_troupe_replay_of_this_version_is_asked_to_build(server, tmp_path, refused):
    address = server.serve([ServerTable(messages.REQUESTS, queue=True)], tmp_path / "root")
    with contextlib.closing(RunningServers([address], 20, None, 20)) as host, refused("not started by", "protocol"):
        host.serve([items_table(Queue())])


def test_reverbs_private_checkpoint_format_still_moves_items_to_another_number_of_shards(server, tmp_path):
    """If a new pin breaks this, see replay/reverb/server_checkpoints.py."""
    tables = [items_table(Queue()), *messages.MESSAGE_TABLES]
    with contextlib.closing(Client(server.serve(tables, tmp_path / "root"), 20)) as client:
        for message in (b"a", b"b", b"c", b"d"):
            client.put("items", message)
        client.put(messages.STATUS, b"stale")
        keep_checkpoint(tmp_path / "root" / client.checkpoint(), tmp_path / "saved" / "0")
        for shard, shards, items in [(0, 1, b"abcd"), (0, 2, b"ab"), (1, 2, b"cd")]:
            server.serve(tables, tmp_path / "root", [tmp_path / "saved"], shard, shards)
            client.reconnect()
            assert b"".join(client.get("items", 4)) == items
            assert client.table(messages.STATUS).size == 0
