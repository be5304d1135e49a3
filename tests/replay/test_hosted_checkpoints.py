"""What `troupe replay` keeps in its --out."""

import contextlib
import re

from disks import fill, small_disk
from kit import Background, latest, train_small

from troupe.experiments import resume
from troupe.replay.reverb import messages
from troupe.replay.reverb.client import Client


def test_a_checkpoint_that_is_cut_short_leaves_the_last_good_one(capsys):
    with small_disk("disk", 1) as disk, Background("replay", "--port", "0", "--out", disk) as server:
        address = server.until(lambda: re.search(r"127.0.0.1:\d+", server.output))[0]
        with contextlib.closing(Client(address, 60)) as client:  # a learner of another version changes nothing
            messages.send(client, messages.REQUESTS, {"ticket": "t", "version": "9.9", "build": []})
            client.wait_for(lambda tables: tables[messages.REPLIES].size, 60, "it did not reply")
            assert "the learner of 9.9" in messages.receive(client, messages.REPLIES)[0]["error"]
        train_small("dqn", replay=address, n_step=1, steps=64, out="run")
        good = {path: path.read_bytes() for path in disk.glob("replay-*/*/*")}
        filler = fill(disk, leaving=2 * 4096)  # room to start from the checkpoint, but not for all of another
        resume("run", steps=128, quiet=True)
        assert re.search("but not replay: .*cut short", capsys.readouterr().err)
        assert {path: path.read_bytes() for path in disk.glob("replay-*/*/*")} == good != {}

        filler.unlink()
        resume("run", steps=192, quiet=True)
        assert latest("replay/size") == 128  # the 64 that were saved, and 64 more
        assert len(list(disk.glob("*/*"))) == 1
