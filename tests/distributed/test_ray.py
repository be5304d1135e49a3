import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import psutil
import pytest
from kit import ROOT, Background, flags, is_running, latest, rows_of, small, summary_of, train_small, wait_until
from namespaces import hosts

from troupe.runtime.files import cache_folder


@pytest.mark.slow
def test_ray_trains_on_an_ordinary_environment_id(monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    words = "train impala --env CartPole-v1 --actors 1 --launcher ray --steps 2000 --eval-every 0 --out run"
    with hosts(1) as (host,):
        command = [*host.prefix, Path(sys.executable).with_name("troupe"), *words.split()]
        done = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    assert summary_of("run")["learner_steps"] > 0


@pytest.mark.slow
def test_impala_trains_on_ray_with_the_users_module_and_recovers_from_a_killed_worker():
    Path("own_task.py").write_text("import toys\nclass Task(toys.Cue): pass\n")
    settings = small(
        "impala",
        env="own_task:Task",
        actors=1,
        launcher="ray",
        steps=10**8,
        log_every=200,
        ray_resources={"actor": {"CPU": 0.5}},
    )
    with (
        hosts(1) as (host,),
        Background("train", "impala", *flags(settings), "--out", "run", prefix=host.prefix) as run,
    ):
        run.until(lambda: latest("episode_return") > 7)
        run.descendants("ray::_Worker")[0].kill()
        run.until(lambda: latest("actors/restarts") == 1)
        steps = latest("steps")
        run.until(lambda: latest("steps") > steps + 1000)
        children = run.descendants()
        time.sleep(1)
    wait_until(lambda: not any(map(is_running, children)), 10)


@pytest.mark.slow
def test_two_learners_train_on_a_private_ray():
    settings = small("impala", actors=1, learners=2, launcher="ray", steps=3000)
    with (
        hosts(1) as (host,),
        Background("train", "impala", *flags(settings), "--out", "run", prefix=host.prefix) as run,
    ):
        assert run.wait() == 0
    assert summary_of("run")["eval_return"] == 8


def home_without_a_cloud():
    """Without this file in its home folder, Ray asks the clouds' metadata addresses which one it is in."""
    home = Path("home").absolute()
    home.mkdir(exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    return str(home)


@contextlib.contextmanager
def ray_node(host, *options):
    command = [Path(sys.executable).with_name("ray"), "start", "--block", "--disable-usage-stats", *options]
    command += [f"--node-ip-address={host.address}", "--object-store-memory=100000000"]
    variables = {"HOME": home_without_a_cloud(), "TROUPE_CACHE": str(cache_folder())}
    with (log := Path(f"{host.name}.log")).open("w") as file:
        node = psutil.Popen([*host.prefix, *command], env=os.environ | variables, stdout=file, stderr=file)
    try:
        wait_until(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None)
        assert node.poll() is None, log.read_text()
        yield node
    finally:
        for process in [node, *node.children(recursive=True)] if node.poll() is None else []:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        node.wait(10)


@pytest.mark.slow
def test_actors_on_another_host_of_an_existing_cluster_get_a_key_by_themselves(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "0" * 64)
    with hosts(2) as (head, worker):
        address = f"{head.address}:6379"
        settings = small("impala", actors=1, launcher="ray", ray_address=address, steps=3000)
        with (
            ray_node(head, "--head", "--port=6379", "--num-cpus=0", "--include-dashboard=false"),
            ray_node(worker, f"--address={address}", "--num-cpus=1"),
            Background("train", "impala", *flags(settings), "--out", "run", prefix=head.prefix) as run,
        ):
            assert run.wait() == 0
    assert summary_of("run")["eval_return"] == 8
    assert "no authentication" not in run.output


@pytest.mark.slow
def test_learners_and_shards_run_on_another_host_and_a_lost_learner_resumes(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "0" * 64)
    Path("own_task.py").write_text("import toys\nclass Task(toys.Cue): pass\n")
    with hosts(2) as (head, worker):
        address, far = f"{head.address}:6379", {"CPU": 0, "far": 1}
        settings = {"actors": 1, "learners": 2, "replay_shards": 2, "launcher": "ray", "ray_address": address}
        settings |= {"ray_resources": {"learner": far, "server": far}, "checkpoint_seconds": 1, "log_every": 200}
        words = flags(small("dqn", env="own_task:Task", steps=10**8, exploration_fraction=1e-5, **settings))
        with (
            ray_node(head, "--head", "--port=6379", "--num-cpus=1", "--include-dashboard=false"),
            ray_node(worker, f"--address={address}", "--num-cpus=0", '--resources={"far": 4}') as node,
            Background("train", "dqn", *words, "--out", "run", prefix=head.prefix) as run,
        ):
            run.until(lambda: latest("episode_return") > 6 and list(Path("run/checkpoints").glob("*/replay")))
            there = {each: " ".join(each.cmdline()) for each in node.children(recursive=True) if is_running(each)}
            learners = [each for each, command in there.items() if "learner_process" in command]
            assert (len(learners), sum("server_main" in command for command in there.values())) == (2, 2)
            updates = latest("learner_steps")
            min(learners, key=psutil.Process.create_time).parent().kill()
            run.until(lambda: "Resuming at step" in run.output and latest("learner_steps") > updates + 1000)
            run.process.terminate()
            assert run.wait(60) == 143
    assert "lost its Ray worker. The learners start again from the last checkpoint" in run.output


def sweep_on_ray(**changes):
    Path("own_task.py").write_text("import toys\nclass Task(toys.Cue): pass\n")
    settings = {"env": "own_task:Task", "steps": 12_000, "log_every": 400, "checkpoint_seconds": 0.2}
    return ["sweep", "ppo", *flags(small("ppo", **settings | changes, launcher="ray")), "--seeds=2", "--out=s"]


def has_saved(seed):
    return any(Path(f"s/trial-000/seed-{seed}/checkpoints").glob("[0-9]*"))


def assert_ends_as_without_ray():
    alone = train_small("ppo", steps=12_000, log_every=400, seed=1)
    assert summary_of("s/trial-000/seed-1")["params_sha256"] == alone.params_sha256
    assert len(json.loads(Path("s/trial-000/seed-1/run.json").read_text())["starts"]) > 1


@pytest.mark.slow
def test_a_sweep_spreads_over_ray_and_survives_the_loss_of_its_workers():
    with hosts(1) as (host,), Background(*sweep_on_ray(), prefix=host.prefix) as run:
        run.until(lambda: has_saved(0) and has_saved(1))
        first, second = run.descendants("sweeps.job_process")
        first.parent().kill()
        second.kill()
        children = run.descendants()
        assert run.wait() == 0
    assert "has lost its Ray worker, and goes on" in run.output and "was killed by SIGKILL, and goes on" in run.output
    assert_ends_as_without_ray()
    wait_until(lambda: not any(map(is_running, children)), 10)


@pytest.mark.slow
def test_ctrl_c_saves_the_runs_of_a_sweep_on_ray():
    words = sweep_on_ray(steps=10**9, checkpoint_seconds=999)
    with hosts(1) as (host,), Background(*words, prefix=host.prefix) as run:
        run.until(lambda: rows_of("s/trial-000/seed-0") and rows_of("s/trial-000/seed-1"))
        run.process.send_signal(signal.SIGINT)
        assert run.wait() == 130
    assert has_saved(0) and has_saved(1) and not list(Path("s").glob("*/*/summary.json"))


@pytest.mark.slow
def test_a_sweep_survives_the_loss_of_a_node(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "0" * 64)
    with hosts(2) as (head, worker):
        address = f"{head.address}:6379"
        with ray_node(head, "--head", "--port=6379", "--num-cpus=1", "--include-dashboard=false"):
            with ray_node(worker, f"--address={address}", "--num-cpus=1"):
                run = Background(*sweep_on_ray(ray_address=address), prefix=head.prefix)
                run.until(lambda: has_saved(0) and has_saved(1))
            with run:
                assert run.wait() == 0
    assert "has lost its Ray worker" in run.output
    assert [summary_of(f"s/trial-000/seed-{seed}")["eval_return"] for seed in (0, 1)] == [8, 8]


IN_A_PROGRAM = """
import json, os, signal, sys
from troupe.cluster import ray_cluster
from troupe.configs import RunConfig
import shipped

class Role:
    def play(self, address, slot, key):
        import ray, shipped
        return address, ray.util.get_node_ip_address(), ray.get_runtime_context().get_assigned_resources()

ray_cluster._Worker = Role
signal.signal(signal.SIGTERM, handler := lambda *_: None)
before = dict(os.environ)
run = RunConfig(actors=1, launcher="ray", **json.loads(sys.argv[1]))
cluster = ray_cluster.RayCluster(run, run.ray_address)
role = cluster.start_role("the server", "0", None)
import ray
played = ray.get(role._playing, timeout=120)
modules = ray.get_runtime_context().runtime_env.get("py_modules", [])
role.close()
cluster.close()
assert signal.getsignal(signal.SIGTERM) is handler
assert os.environ == before, os.environ.keys() ^ before.keys()
print(json.dumps([*played, len(modules)]))
"""


def launch_one_role(host, settings, **variables):
    Path("shipped.py").touch()
    command = [*host.prefix, sys.executable, "-c", IN_A_PROGRAM, json.dumps(settings)]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=300)


def job_with_modules():
    with zipfile.ZipFile("job.zip", "w") as archive:
        archive.writestr("job/from_the_job.py", "")
    job = {"runtime_env": {"py_modules": [Path("job.zip").absolute().as_uri()]}}
    return {"RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps(job)}


WITH_A_GPU = """
import json, os, ray
from troupe.cluster import ray_cluster
from troupe.configs import RunConfig

class Role:
    def play(self, address, slot, key):
        return os.environ.get("JAX_PLATFORMS"), os.environ.get("CUDA_VISIBLE_DEVICES") or None

ray_cluster._Worker = Role
ray.init("local", num_cpus=2, num_gpus=1, include_dashboard=False)
run = RunConfig(env="CartPole-v1", actors=1, launcher="ray", ray_resources={"actor": {"GPU": 0.5}})
cluster = ray_cluster.RayCluster(run, None)
roles = [cluster.start_role("the server", slot, None) for slot in ("0", "evaluator")]
print(json.dumps(ray.get([role._playing for role in roles], timeout=120)))
"""


@pytest.mark.slow
def test_a_role_that_ray_gives_a_gpu_may_use_it():
    variables = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    with hosts(1) as (host,):
        command = [*host.prefix, sys.executable, "-c", WITH_A_GPU]
        variables |= {"RAY_USAGE_STATS_ENABLED": "0", "HOME": home_without_a_cloud()}
        done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300)
    assert json.loads(done.stdout) == [[None, "0"], ["cpu", None]], done.stderr


@pytest.mark.slow
def test_a_private_ray_inside_a_job_leaves_variables_and_the_sigterm_handler_as_they_were():
    with hosts(1) as (host,):
        done = launch_one_role(host, {}, TROUPE_CACHE="p[lr=3] *{a,b}\\'q\"", **job_with_modules())
    assert done.returncode == 0, done.stderr
    address, host, _, uploads = json.loads(done.stdout)
    assert (address, host, uploads) == ("the server", "127.0.0.1", 0)


@pytest.mark.slow
def test_a_jobs_modules_are_kept_and_a_cluster_is_refused_a_server_on_loopback(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "0" * 64)
    with hosts(1) as (head,), ray_node(head, "--head", "--port=6379", "--num-cpus=1", "--include-dashboard=false"):
        settings = {"ray_address": f"{head.address}:6379"}
        alone, in_a_job = launch_one_role(head, settings), launch_one_role(head, settings, **job_with_modules())
        words = flags(small("impala", actors=1, launcher="ray", replay="127.0.0.1:8000", **settings))
        with (
            Background("replay", prefix=head.prefix),
            Background("train", "impala", *words, "--out", "run", prefix=head.prefix) as run,
        ):
            assert run.wait() == 1
    assert in_a_job.returncode == 0, in_a_job.stderr
    assert json.loads(in_a_job.stdout)[-1] == json.loads(alone.stdout)[-1] + 1
    assert "Give --replay an address that those can reach" in run.output


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("_node_ip_address", "_private/worker.py"),
        ("RAY_OVERRIDE_JOB_RUNTIME_ENV", "_private/worker.py"),
        ("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "_private/ray_constants.py"),
        ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "_private/ray_constants.py"),
        ("RAY_JOB_CONFIG_JSON_ENV_VAR", "_private/runtime_env/constants.py"),
        ("ray_bootstrap_config.yaml", "dashboard/modules/usage_stats/usage_stats_head.py"),
        ("is_connected", "util/client/__init__.py"),
    ],
)
def test_ray_still_has_the_private_names_that_troupe_uses(name, file):
    package = Path(importlib.util.find_spec("ray").origin).parent
    assert name in (ROOT / "cluster/ray_connection.py").read_text()
    assert name in (package / file).read_text(), f"Ray has moved or dropped {name}. See cluster/ray_connection.py."
