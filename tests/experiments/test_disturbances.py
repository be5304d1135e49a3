"""Whatever happens to a run, it resumes, and only `kill -9` of the learner costs an update.

TROUPE_TEST_DISTURBANCES=50 makes this the full trial. Each start is also the check that the last one can resume.
"""

import contextlib
import itertools
import json
import os
import random
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from disks import fill, small_disk
from kit import Background, flags, is_running, small, wait_until

from troupe.experiments import resume
from troupe.experiments.storage.checkpoints import newest_checkpoint

WAYS = {
    "memory": ({}, ["full disk", "kill learner", "terminate all"]),
    "reverb": ({"replay": "reverb"}, ["kill server", "terminate all", "full disk", "kill learner"]),
    "actors": ({"actors": 1}, ["terminate all", "kill server", "full disk", "kill actor", "kill learner"]),
}
TOTAL = int(os.environ.get("TROUPE_TEST_DISTURBANCES", 3))


def updates_logged():
    with contextlib.suppress(FileNotFoundError):
        return json.loads(Path("last-row.json").read_text())["learner_steps"]
    return 0


def disturb(kind, run, disk, children):
    if kind == "kill learner":
        run.process.kill()
    elif kind == "kill server":
        run.descendants("server_main")[0].kill()
        run.until(lambda: "It goes on" in run.output)
        updates = updates_logged()
        run.until(lambda: updates_logged() > updates)
        run.process.terminate()
    elif kind == "kill actor":
        run.descendants("cluster.roles")[0].kill()
        run.until(lambda: "restarting actor 0" in run.output)
        run.process.terminate()
    elif kind == "terminate all":
        for process in [*children, run.process, run.process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
    else:
        filler = fill(disk)
        with contextlib.suppress(subprocess.TimeoutExpired):
            run.wait(3)
        run.process.terminate()
        run.wait()
        filler.unlink()
    run.wait()


@pytest.mark.slow
@pytest.mark.timeout(600 + 60 * TOTAL)
@pytest.mark.parametrize("way", WAYS)
def test_a_disturbed_run_resumes_and_keeps_its_updates(way):
    (settings, kinds), draw = WAYS[way], random.Random(way)
    count = len(range(TOTAL)[list(WAYS).index(way) :: len(WAYS)])
    own = {"steps": 10**8, "log_every": 1, "loggers": ["plugins:LastRow"], "checkpoint_seconds": 0.5, "timeout": 8}
    with small_disk("disk", 200) as disk:
        folder, kept = disk / "run [lr=3]", 0
        words = ["train", "dqn", *flags(small("dqn", prioritized=True, replay_size=2000, **own | settings))]
        for kind in itertools.islice(itertools.cycle(kinds), count):
            Path("last-row.json").unlink(missing_ok=True)
            with Background(*(["resume", folder] if folder.exists() else [*words, "--out", folder])) as run:
                run.until(lambda kept=kept: updates_logged() > kept)
                time.sleep(draw.uniform(0, 1.5))
                disturb(kind, run, disk, children := run.descendants())
            wait_until(lambda children=children: not any(map(is_running, children)), 20)
            assert "Traceback" not in run.output and "damaged" not in run.output
            before, checkpoint = kept, newest_checkpoint(folder / "checkpoints")
            kept = int(checkpoint.read("training")["learner"]["counts"][0]) if checkpoint else 0
            print(f"{way}, {kind}: {updates_logged()} updates logged, {kept} kept")
            assert kept >= (before if kind == "kill learner" else updates_logged())
            if kind == "terminate all":
                assert (checkpoint.path / "replay").is_dir()
            if kind != "kill learner":
                assert not [*folder.glob("checkpoints/.*"), *folder.glob("checkpoints/*/.*"), *folder.glob(".re*")]
        steps = checkpoint.read("training")["counters"]["env_steps"]
        logged = json.loads(Path("last-row.json").read_text())["steps"]
        assert resume(folder, steps=max(steps, logged) + 200, actors=0, quiet=True).learner_steps > kept
