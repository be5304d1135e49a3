"""The processes in which a sweep's runs train."""

import os
import signal
import subprocess
import sys
import types

import psutil
import pytest
from kit import ROOT, is_running, wait_until

from troupe.experiments.sweeps import ray_runner
from troupe.experiments.sweeps.job_process import JobProcess
from troupe.runtime.processes import end_child

OFF_LINUX = (
    "import runpy, subprocess, sys; sys.platform = 'darwin'; del sys.argv[0]; "
    "runpy.run_path(sys.argv[0], run_name='__main__')"
)
SAVES_AT_SIGTERM = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
signal.signal(signal.SIGINT, lambda *_: print('saving', flush=True))
print(os.getpid(), flush=True)
time.sleep(10)
"""


@pytest.fixture
def tethered():
    """The tether as it runs on other systems than Linux, and the id of its command's process."""
    command = [sys.executable, "-c", OFF_LINUX, ROOT / "runtime/tether.py", str(os.getpid())]
    command += [sys.executable, "-c", SAVES_AT_SIGTERM]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as child:
        yield child, psutil.Process(int(child.stdout.readline()))
        end_child(child)


def test_off_linux_a_child_gets_the_signal_to_save_and_its_exit_code_is_kept(tethered):
    child, _ = tethered
    child.terminate()
    assert child.wait(20) == 7


def test_off_linux_a_killed_child_is_reported_as_killed(tethered):
    child, command = tethered
    command.kill()
    assert child.wait(20) == -signal.SIGKILL


def test_off_linux_ending_a_child_that_is_still_saving_leaves_no_orphan(tethered):
    child, command = tethered
    child.send_signal(signal.SIGINT)
    assert child.stdout.readline() == b"saving\n"
    end_child(child)
    assert wait_until(lambda: not is_running(command), timeout=20)


def test_a_ray_worker_starts_another_process_when_its_task_has_another_gpu(monkeypatch, tmp_path):
    gpus = []

    def start(process, searched, variables, stderr):
        gpus.append(variables["CUDA_VISIBLE_DEVICES"])
        process.child = types.SimpleNamespace(poll=lambda: None)

    monkeypatch.setattr(JobProcess, "__init__", start)
    monkeypatch.setattr(JobProcess, "close", lambda process: setattr(process.child, "poll", lambda: -9))
    monkeypatch.setattr(ray_runner._WorkerProcess, "current", None)
    monkeypatch.setattr(ray_runner._WorkerProcess, "train", lambda *_: None)
    (tmp_path / "sweep.json").touch()
    for gpu in "001":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpu)  # as Ray does before each task
        ray_runner._train(types.SimpleNamespace(root=tmp_path), [], {"CPU": 1, "GPU": 1})
    assert gpus == ["0", "1"]
