"""`troupe report` writes one file, which a real browser draws with no network."""

import html
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import teachers
import yaml
from kit import ROOT, cue_dataset, rows_of, small, some_of, train_small
from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

from troupe.cli.main import main
from troupe.experiments import evaluate, report, sweep
from troupe.runtime import TroupeError

TRAP = "</script><img src=x onerror=alert(1)>"
DATA = ROOT / "tests" / "data"
# The number of pixels that have the first line's colour, in each chart.
COUNT_PIXELS = """
const within = root => [...root.querySelectorAll("*")]
    .flatMap(each => each.shadowRoot ? within(each.shadowRoot) : [each]);
return [...document.querySelectorAll("figure")].map(figure => within(figure)
    .filter(each => each.tagName == "CANVAS" && each.width)
    .map(canvas => new Uint32Array(canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data.buffer))
    .reduce((count, pixels) => count + pixels.filter(pixel => pixel == 0xffb27200).length, 0));
"""


def text_of(path="report.html"):
    page = re.sub(r"(?s)<(script|style)\b.*?</\1>", "", Path(path).read_text())
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", page)).split())


def command_in(path="report.html"):
    return shlex.split(html.unescape(re.search("<pre>(troupe .*)</pre>", Path(path).read_text())[1]))[1:]


@pytest.fixture
def browser():
    if not (driver := shutil.which("chromedriver")):
        pytest.skip("this needs Chromium and its driver, which .ci/run installs")
    options = webdriver.ChromeOptions()
    for flag in ("headless", "no-sandbox", "disable-gpu", "disable-background-networking", "disable-component-update"):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        browser.set_network_conditions(offline=True, latency=0, throughput=0)
        yield browser


def test_a_report_leads_with_the_result_beside_random_play_and_a_controller(trained):
    run = trained("dqn", steps=1200, log_every=400)
    assert main(["report", "run", "--against", "teachers:always_high", "--out", "report.html"]) == 0
    text, other = text_of(), evaluate(run, episodes=30, against=teachers.always_high)
    assert "8 is the mean return over 30 new episodes, with a 95% interval of 8 to 8" in text
    assert f"teachers:always_high {other.against.mean_return:.4g}" in text and "random play" in text
    assert "The policy is better than teachers:always_high." in text
    parts = ["Learning curves", "Diagnosis", "The learner's metrics", "Where the time went", "Settings that differ"]
    assert sorted(parts, key=text.index) == parts
    assert "steps Environment steps in all" in text and "keep_checkpoints" not in text
    assert "data:video/mp4" in Path("report.html").read_text()


def test_a_browser_draws_the_curves_with_no_network_and_keeps_html_as_text(trained, browser):
    runs = [trained("dqn", out=name, steps=1200, log_every=400) for name in ("<b>run", "failed")]
    (runs[1].folder / "summary.json").unlink()
    (runs[1].folder / "failure.json").write_text(json.dumps({"format": 1, "error": TRAP}))
    config = runs[1].folder / "config.yaml"
    config.write_text(yaml.safe_dump(yaml.safe_load(config.read_text()) | {"env_args": {"name": TRAP}}))
    browser.get(report(runs, labels=[TRAP, "$$x$$"], plays=False).absolute().as_uri())
    wait = WebDriverWait(browser, 120)
    wait.until(lambda _: browser.execute_script("return Bokeh.documents[0]?.is_idle"))
    pixels = browser.execute_script(COUNT_PIXELS)
    assert len(pixels) > 10 and min(pixels) > 10
    assert [each for each in browser.get_log("browser") if each["level"] in ("SEVERE", "WARNING")] == []
    assert not browser.find_elements("tag name", "img")
    text = browser.find_element("tag name", "body").text
    assert f"The run failed: {TRAP}" in text and f"{TRAP} on toys:Cue" in text and "<b>run" in text


def test_the_command_in_a_report_repeats_the_run():
    settings = {"env_args": {"continuous": True}, "share_torso": False, "max_gradient_norm": None, "seed": 3}
    first = train_small("ppo", **settings, steps=32, out="run")
    report(first, plays=False)
    assert main([*command_in(), "--out=again", "--quiet"]) == 0
    assert Path("again/config.yaml").read_text() == Path("run/config.yaml").read_text()


@pytest.mark.slow
def test_an_environment_that_renders_is_filmed_and_a_presets_values_are_in_the_command():
    train_small("ppo", env="CartPole-v1", steps=64, out="run")
    assert 'src="data:video/mp4;base64,AAAA' in report("run", episodes=2).read_text()
    assert main([*command_in(), "--out=again", "--quiet"]) == 0
    first, again = (yaml.safe_load(Path(each, "config.yaml").read_text()) for each in ("run", "again"))
    assert again == first | {"preset": "none"}


@pytest.mark.parametrize("name", ["pruned", "population"])
def test_a_sweep_shows_its_score_against_each_setting(name):
    shutil.copytree(DATA / "format-4" / name, name)
    for _ in ("finished", "under way"):
        page = report(name, plays=False).read_text()
        assert re.search(r"Score against each setting.*? learning_rate", text_of()) and "All runs" in text_of()
        assert ("<img" in page) == (name == "population") and command_in()[:2] == ["sweep", "ppo"]
        Path(name, "results.json").unlink(missing_ok=True)


@pytest.mark.slow
def test_the_command_in_a_sweeps_report_repeats_the_sweep():
    settings = small("ppo", steps=32) | {"seeds": 2, "trials": 2, "search": {"activation": ["relu", "elu"]}}
    first = sweep("ppo", out="sweep", quiet=True, **settings)
    report("sweep", episodes=2)
    assert "the winner, on fresh seeds" in text_of()
    assert main([*command_in(), "--out=again", "--quiet", "--jobs=1"]) == 0
    assert json.loads(Path("again/results.json").read_text())["trials"] == first.trials


RUNS = {
    "no evaluation": ("dqn", {"eval_episodes": 0}, "return of the latest training episodes"),
    "no environment": ("bc", {"env": None, "dataset": "cue.npz", "steps": 20}, "loss on held-out episodes"),
    "rivals": ("ppo", {"env": "games:Nim"}, "Against random play"),
    "a team": ("ppo", {"env": "games:Roles"}, "compared with"),
    "in JAX": ("ppo", {"env": "pure_toys:Cue"}, "new episodes"),
}


@pytest.mark.parametrize("name", some_of(RUNS, lambda name: name == "no evaluation"))
def test_every_kind_of_run_gets_a_report(name):
    cue_dataset()
    agent, settings, words = RUNS[name]
    report(train_small(agent, **settings), episodes=2)
    assert words in text_of()


def test_a_run_of_the_first_release_and_one_that_is_under_way_get_reports():
    shutil.copytree(DATA / "format-1" / "dqn", "run")
    report("run", episodes=2)
    assert "over 2 new episodes" in text_of() and "finished" in text_of()
    shutil.rmtree("run/checkpoints")
    Path("run/summary.json").unlink()
    Path("run/metrics.jsonl").write_text('{"steps": 1, "episode_re')
    report("run")
    assert "not finished" in text_of() and "no score yet" in text_of()


def test_a_run_whose_environment_is_gone_is_reported_from_its_logs(trained):
    config = trained("dqn", steps=1200, log_every=400).folder / "config.yaml"
    config.write_text(config.read_text().replace("toys:Cue", "gone:Cue"))
    report("run")
    assert "latest evaluation" in text_of() and "has no new episodes" in text_of()
    with pytest.raises(TroupeError, match="gone"):
        report("run", against=teachers.always_high)


@pytest.mark.parametrize("count", some_of([20_000, 1_000_000], lambda count: count < 1e5))
def test_the_file_does_not_grow_with_the_rows(count, trained):
    row = {
        key: value for key, value in rows_of(trained("dqn", steps=1200, log_every=400))[-1].items() if "eval" not in key
    }
    rest = json.dumps({key: row[key] for key in list(row)[1:12]})[1:]
    Path("run/metrics.jsonl").write_text("".join(f'{{"steps": {step}, {rest}\n' for step in range(count)))
    assert report("run", plays=False).stat().st_size < 2e6


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run --out report.pdf", "must end in .html"),
        ("absent", "does not exist"),
        ("run --against rule.py", "MODULE:FUNCTION"),
        ("run --no-plays --against a:b", "Leave"),
    ],
)
def test_a_report_that_cannot_be_is_refused(words, message, capsys):
    assert main(["report", *words.split()]) == 1
    assert message in capsys.readouterr().err and not list(Path().iterdir())
