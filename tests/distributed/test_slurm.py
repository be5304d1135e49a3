"""The job script in docs/reference/distributed.md."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from kit import ROOT, flags, latest, rows_of, small, wait_until
from namespaces import hosts

from troupe.experiments.storage.checkpoints import newest_checkpoint

CONFIG = """ClusterName=trial
SlurmctldHost=node1(10.77.0.1)
SlurmUser=root
AuthInfo=socket={here}/munge
StateSaveLocation={here}
SlurmdSpoolDir={here}/%n
SlurmctldPidFile={here}/controller.pid
SlurmdPidFile={here}/%n.pid
SlurmctldLogFile={here}/controller.log
SlurmdLogFile={here}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=bf_interval=2
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=node[1-2] NodeAddr=10.77.0.[1-2] CPUs=8 Gres=gpu:1
NodeName=node3 NodeAddr=10.77.0.3 CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""


def small_script():
    script = re.search(r"```sh\n(#!/bin/bash.*?)```", (ROOT / "docs/reference/distributed.md").read_text(), re.DOTALL)[
        1
    ]
    small_run = shlex.join(["dqn", *flags(small("dqn", steps=10**8, log_every=200, timeout=40))])
    return script.replace("impala --env my_envs:Maze", small_run).replace("my_envs", "toys").replace("32\n", "2\n")


def job_variables():
    return os.environ | {"SCRATCH": os.getcwd(), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


def saved_updates():
    return newest_checkpoint(Path("run/checkpoints")).read("training")["learner"]["counts"][0]


@pytest.mark.slow
def test_the_script_saves_when_its_steps_are_signalled():
    """With stand-ins for Slurm's commands, and one task in each step."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        script = small_script().replace("8000", str(probe.getsockname()[1]))
    assert all(word in script for word in ("--gpus-per-node", "--signal=TERM@"))
    stand_ins = 'scontrol() { echo 127.0.0.1; }\nsrun() { shift 2; SLURM_PROCID=0 "$@"; }\n'
    with hosts(1) as (host,):
        job = psutil.Popen(
            [*host.prefix, "bash", "-c", stand_ins + script], env=job_variables(), start_new_session=True
        )
        try:
            wait_until(lambda: latest("learner_steps"))
            steps = [each for each in job.children(recursive=True) if each.name() == "troupe"]
            assert sum(each.cmdline()[-2:] == ["--index", "0"] for each in steps) == 2
            for step in steps:
                step.terminate()
            assert job.wait(60) == 143
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
    assert saved_updates() >= latest("learner_steps")


@pytest.mark.parametrize("code", [0, 1, 143])
def test_the_script_ends_as_its_learners_do(code):
    stand_ins = (
        f"scontrol() {{ echo node; }}\ntroupe() {{ :; }}\nsrun() {{ [[ $* != *--coordinator* ]] || return {code}; }}\n"
    )
    assert (
        subprocess.run(["bash", "-c", stand_ins + small_script()], env=job_variables(), timeout=60).returncode == code
    )


@contextlib.contextmanager
def slurm():
    """Three nodes, each a namespace with its own host name. Their GPUs are stand-in device files."""
    here = Path(tempfile.mkdtemp())  # a socket's path must be short
    (here / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # which, unlike v2, needs nothing until it is used
    (here / "slurm.conf").write_text(CONFIG.format(here=here))
    (here / "gres.conf").write_text("NodeName=node[1-2] Name=gpu File=/dev/zero\n")
    (here / "hosts").write_text("127.0.0.1 localhost\n" + "".join(f"10.77.0.{n} node{n}\n" for n in (1, 2, 3)))
    subprocess.run(["mungekey", "--keyfile", here / "munge.key"], check=True)
    variables, daemons = job_variables() | {"SLURM_CONF": str(here / "slurm.conf")}, []
    with hosts(3) as nodes:

        def on(number, *command):
            setup = f'hostname node{number} && mount --bind {here}/hosts /etc/hosts && exec "$@"'
            return [*nodes[number - 1].prefix, "unshare", "--uts", "--mount", "sh", "-c", setup, "-", *command]

        def run(*command):
            return subprocess.run(on(1, *command), env=variables, capture_output=True, text=True, timeout=60)

        files = [f"--{name}-file={here}/munge.{name}" for name in ("key", "pid", "seed")]
        try:
            daemons.append(psutil.Popen(on(1, "munged", "--foreground", "--force", f"--socket={here}/munge", *files)))
            wait_until((here / "munge").exists)
            commands = [on(1, "slurmctld", "-D"), *(on(n, "slurmd", "-D") for n in (1, 2, 3))]
            daemons += [psutil.Popen(command, env=variables) for command in commands]
            wait_until(lambda: run("sinfo", "--noheader", "--format=%D %t").stdout == "3 idle\n", 60)
            yield run
        finally:
            run("scancel", "--signal=KILL", "--full", "--user=root")
            with contextlib.suppress(AssertionError):
                wait_until(lambda: not run("squeue", "--noheader").stdout, 60)
            for daemon in daemons:
                daemon.kill()
                daemon.wait()
            shutil.rmtree(here)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.skipif(not shutil.which("slurmctld"), reason="needs Slurm and munge")
def test_under_slurm_the_run_saves_at_its_time_limit_and_on_scancel_and_resumes():
    script = small_script().replace("TERM@120", "TERM@60 --time=3").replace("--ntasks=2", "--ntasks=2 --time=3")
    Path("job").write_text(script)
    with slurm() as run:
        submitted = run("sbatch", "--output=first.log", "job")
        assert submitted.returncode == 0, submitted.stderr
        wait_until(lambda: not run("squeue", "--noheader").stdout, 300)
        assert "stopped: saved at step" in Path("first.log").read_text()
        logged = rows_of("run")
        assert saved_updates() >= latest("learner_steps") > 0

        job = run("sbatch", "--parsable", "--output=second.log", "job").stdout.strip()
        wait_until(lambda: len(rows_of("run")) > len(logged) + 3)
        run("scancel", job)
        wait_until(lambda: not run("squeue", "--noheader").stdout, 120)
    assert "in each of 2 processes" in Path("second.log").read_text()
    assert rows_of("run")[: len(logged)] == logged
    assert rows_of("run")[len(logged)]["replay/size"] > logged[-1]["replay/size"]
    assert saved_updates() >= latest("learner_steps") > logged[-1]["learner_steps"]
