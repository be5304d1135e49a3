import json
import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from kit import rows_of, train_small
from tensorboardX.proto.event_pb2 import Event

from troupe.experiments import resume
from troupe.experiments.storage.logs import Logs, read_rows
from troupe.experiments.storage.run_folder import RunFolder

METRICS = Path("metrics.jsonl")
ROWS = [b'{"steps": %d}\n' % steps for steps in (1, 2, 3)]


def steps_in_file():
    return [row["steps"] for row in read_rows(METRICS)]


def resume_at(steps):
    with Logs(RunFolder("."), ["tensorboard"], steps) as logs:
        logs.write({"steps": 9})


@pytest.mark.parametrize("damage", [b'{"steps": 2, "lo\0\0\n', b"[2]\n", b'{"loss": 2}\n', b'{"steps": "2"}\n'])
def test_a_damaged_line_is_named_and_a_resume_keeps_it(damage, capsys):
    METRICS.write_bytes(ROWS[0] + damage + ROWS[2])
    assert steps_in_file() == [1, 3]
    assert "metrics.jsonl: left out line 2" in capsys.readouterr().err
    resume_at(2)
    assert METRICS.read_bytes() == ROWS[0] + damage + b'{"steps": 9}\n'
    assert "line 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    "content",
    [
        b"".join(ROWS) + b'{"steps": 4, "lo',
        b"".join(ROWS).rstrip(),
        b"\xef\xbb\xbf" + b"".join(ROWS).replace(b"\n", b"\r\n\r\n"),
    ],
    ids=["being written", "no last newline", "saved on Windows"],
)
def test_a_whole_file_reads_and_resumes_without_a_warning(content, capsys):
    METRICS.write_bytes(content)
    assert steps_in_file() == [1, 2, 3]
    resume_at(3)
    assert steps_in_file() == [1, 2, 3, 9]
    assert not capsys.readouterr().err


BESIDE_THE_USERS_RUN = """
import os, sys, wandb
from troupe.experiments.storage.logs import Logs
from troupe.experiments.storage.run_folder import RunFolder

def log(name):
    folder, before = RunFolder(name), dict(os.environ)
    folder.path.mkdir()
    folder.config_file.write_text("agent: ppo")
    folder.record_start(str(len(name)), "CPU")
    with Logs(folder, ["wandb", "tensorboard"], 0) as logs:
        logs.write({"steps": 1, "from_troupe": 1})
    assert os.environ == before

log("first")
with wandb.init(dir="mine") as mine:
    log(sys.argv[1])
    assert wandb.run is mine
    mine.log({"from_user": 1})
"""


def test_wandb_gets_a_run_of_its_own_beside_an_open_one_under_any_path(tmp_path, monkeypatch):
    monkeypatch.delenv("CRC32C_SW_MODE", raising=False)  # tensorboardX sets it as it loads, maybe in an earlier test
    folder = "p[lr=3] *{a,b}\\'q\""
    variables = {f"WANDB_{name}_DIR": str(tmp_path) for name in ("CACHE", "CONFIG", "DATA")}
    variables |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    subprocess.run([sys.executable, "-c", BESIDE_THE_USERS_RUN, folder], env=os.environ | variables, check=True)
    ours, theirs = (next(Path(name).glob("wandb/offline-*/*.wandb")).read_bytes() for name in (folder, "mine"))
    assert (b"from_troupe" in ours, b"from_user" in ours) == (True, False)
    assert (b"from_troupe" in theirs, b"from_user" in theirs) == (False, True)
    assert b"from_troupe" in next(Path(folder, "tensorboard").iterdir()).read_bytes()


def wandb_records(path):
    """The records of an offline run. Its file is in LevelDB's log format, which splits them at every 32 kB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, pieces = path.read_bytes(), 7, b""
    while place + 7 <= len(data):
        if -place % 32768 in range(1, 7):
            place += -place % 32768
        _, size, kind = struct.unpack_from("<IHB", data, place)
        pieces, place = pieces + data[place + 7 : place + 7 + size], place + 7 + size
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def wandb_runs(folder):
    """By id: the steps of its rows, and the exit code of each start."""
    runs = {}
    for path in sorted(Path(folder).glob("wandb/offline-*/*.wandb"), key=os.path.getmtime):
        steps, codes = runs.setdefault(path.stem, ([], []))
        for record in wandb_records(path):
            steps += [record.history.step.num] if record.HasField("history") else []
            codes += [record.exit.exit_code] if record.HasField("exit") else []
    return list(runs.values())


def test_wandb_learns_of_a_crash_and_its_latest_run_has_no_abandoned_rows(monkeypatch, tmp_path, refused):
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    train_small("ppo", steps=128, log_every=64, loggers=["wandb"], out="run")
    with refused("ZeroDivisionError"):
        resume("run", steps=512, callbacks=[lambda run, row: {"x": 1 / (row["steps"] < 256)}], quiet=True)
    crashed = ([64, 128, 192, 256], [0, 1])
    assert wandb_runs("run") == [crashed]
    first = min(Path("run/wandb").glob("offline-*"))
    first.with_name(f"{first.name}-1").mkdir(exist_ok=True)  # as wandb names a second start within one second
    shutil.rmtree("run/checkpoints/000002")  # as if it had been killed before that save
    resume("run", steps=300, log_every=100, callbacks=[], quiet=True)
    assert wandb_runs("run") == [crashed, ([64, 128, 200, 300], [0])]
    assert [row["steps"] for row in rows_of("run")] == [64, 128, 200, 300]


def events():
    (path,), found = Path("tensorboard").iterdir(), []
    data = path.read_bytes()
    while data:
        (size,) = struct.unpack("<Q", data[:8])
        found.append(Event.FromString(data[12 : 12 + size]))
        data = data[16 + size :]
    return found[1:]


def log(rows, keep_until, loggers=("tensorboard",)):
    with Logs(RunFolder("."), loggers, keep_until) as logs:
        for steps in rows:
            logs.write({"steps": steps, "loss": float("inf"), "return": steps / 3})


def test_a_start_neither_reads_nor_writes_the_earlier_rows_again(monkeypatch):
    log(range(1, 2001), 0)
    before, parsed, loads = events(), [], json.loads
    monkeypatch.setattr(json, "loads", lambda line: parsed.append(line) or loads(line))
    log([2001], 2000)
    assert [row["steps"] for row in read_rows(METRICS, after=1999)] == [2000, 2001]
    assert len(parsed) < 20
    assert [event.wall_time for event in events()[:-1]] == [event.wall_time for event in before]
    assert [event.step for event in events()] == list(range(1, 2002))


def test_tensorboard_has_each_row_once_after_a_rewind_a_gap_or_a_torn_event():
    log([1, 2, 3], 0)
    log([4], 2)
    assert [event.step for event in events()] == [1, 2, 4]
    log([5], 4, loggers=[])
    log([6], 5)
    (path,) = Path("tensorboard").iterdir()
    path.write_bytes(path.read_bytes()[:-3])
    log([7], 6)
    assert [event.step for event in events()] == [1, 2, 4, 5, 6, 7]
