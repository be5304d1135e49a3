import time
from pathlib import Path

from kit import Background, flags, is_running, latest, small, wait_until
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
