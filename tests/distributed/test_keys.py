"""Key files. test_by_hand.py has a stranger try a live server."""

import socket
import threading
from pathlib import Path

import pytest
from disks import fill, small_disk

from troupe.cli.main import main
from troupe.cluster.learner_group import PeerConnection
from troupe.replay.reverb import messages
from troupe.replay.reverb.client import Client
from troupe.runtime import TroupeError
from troupe.runtime.keys import Key


def test_a_key_is_private_new_and_never_overwritten(capsys):
    assert [main(["key", name]) for name in ("keys/a [1]", "b", "b")] == [0, 0, 1]
    assert Path("b").stat().st_mode & 0o777 == 0o600
    key = Key.read("b")
    assert key != Key.read("keys/a [1]")
    assert key.secret.splitlines()[1] not in repr(key) + "".join(capsys.readouterr())


def test_a_key_on_a_full_disk_leaves_nothing_to_block_the_retry(capsys):
    with small_disk("disk", 1) as disk:
        filler = fill(disk)
        assert main(["key", "disk/key"]) == 1
        assert list(disk.iterdir()) == [filler]
        assert "disk/key: No space left" in capsys.readouterr().err
        filler.unlink()
        assert main(["key", "disk/key"]) == 0


def test_a_key_as_an_editor_saves_it_reads_like_a_clean_one():
    key = Key.make()
    Path("key").write_text("\n" + key.pem + "\n", encoding="utf-8-sig", newline="\r\n")
    assert Key.read("key") == key


@pytest.mark.parametrize(
    "damage",
    [lambda key: key.pem[:-80], lambda key: key.certificate + Key.make().secret, lambda key: "", lambda key: "\xff"],
)
def test_a_damaged_key_is_refused(damage, refused):
    Path("key").write_text(damage(Key.make()), encoding="latin-1")
    with refused("key is not a key"):
        Key.read("key")


def test_a_key_given_in_place_of_its_file_is_not_repeated_or_stored(capsys):
    key = Key.make()
    assert main(["train", "dqn", "--env", "CartPole-v1", "--actors", "1", f"--key={key.pem}", "--out", "run"]) == 1
    assert key.secret.splitlines()[1] not in capsys.readouterr().err
    assert not Path("run").exists()


def test_a_key_for_a_server_that_has_none_is_refused(server, tmp_path, refused):
    client = Client(server.serve(messages.MESSAGE_TABLES, tmp_path / "root"), 20, Key.make())
    with refused("has no key"):
        client.wait_for(bool, 100, "it never answered")


def test_a_learner_with_another_key_cannot_join(refused):
    errors = []

    def listen():
        try:
            PeerConnection(listener.accept()[0], Key.make(), 20, is_listener=True)
        except TroupeError as error:
            errors.append(str(error))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=listen)).start()
        with refused("another key"):
            PeerConnection(socket.create_connection(listener.getsockname()), Key.make(), 20, is_listener=False)
        thread.join(20)
    assert "another key" in errors[0]
