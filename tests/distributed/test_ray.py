import contextlib
import os
import sys
import time
from pathlib import Path

import psutil
import pytest
from kit import Background, flags, is_running, latest, small, summary_of, wait_until
from namespaces import hosts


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
        Path("own_task.py").unlink()  # the restarted worker has only the copy that Ray shipped
        run.descendants("ray::_Role")[0].kill()
        run.until(lambda: latest("actors/restarts") == 1)
        steps = latest("steps")
        run.until(lambda: latest("steps") > steps + 1000)
        children = run.descendants()
        time.sleep(1)
    wait_until(lambda: not any(map(is_running, children)), 10)


@contextlib.contextmanager
def ray_node(host, *options):
    home = Path("home").absolute()
    home.mkdir(exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")  # or Ray asks which cloud it is in
    command = [Path(sys.executable).with_name("ray"), "start", "--block", "--disable-usage-stats", *options]
    command += [f"--node-ip-address={host.address}", "--object-store-memory=100000000"]
    with (log := Path(f"{host.name}.log")).open("w") as file:
        node = psutil.Popen([*host.prefix, *command], env=os.environ | {"HOME": str(home)}, stdout=file, stderr=file)
    try:
        wait_until(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None)
        assert node.poll() is None, log.read_text()
        yield node
    finally:
        for process in [node, *node.children(recursive=True)] if node.poll() is None else []:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        node.wait(10)


@pytest.mark.skipif("TROUPE_TEST_CLUSTER" not in os.environ, reason="slow; set TROUPE_TEST_CLUSTER=1")
def test_actors_run_on_another_host_of_an_existing_cluster(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "0" * 64)
    with hosts(2) as (head, worker):
        address = f"{head.address}:6379"
        settings = small("impala", actors=1, launcher="ray", ray_address=address, steps=3000, open_server=True)
        with (
            ray_node(head, "--head", "--port=6379", "--num-cpus=0", "--include-dashboard=false"),
            ray_node(worker, f"--address={address}", "--num-cpus=1"),
            Background("train", "impala", *flags(settings), "--out", "run", prefix=head.prefix) as run,
        ):
            assert run.wait() == 0
    assert summary_of("run")["eval_return"] == 8
