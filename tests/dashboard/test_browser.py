"""The page in Chromium. scripts/test-browser.sh runs these, and keeps their screenshots."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from fake_logs import FakeLog
from runs import command
from visitor import Visitor

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]
MARKUP = "<img src=x onerror=\"document.title='injected'\"></script><b>&amp;"
CROWD = """
import sys, threading
from viceroy.actor import Actor, current_rank, endpoint
from viceroy.job import LocalJob, TelemetryConfig

class Worker(Actor):
    @endpoint
    def work(self):
        if current_rank().rank == 777:
            threading.Event().wait()

state = LocalJob().enable_telemetry(TelemetryConfig(dashboard_port=0)).state(cached_path=None)
workers = state.hosts.spawn_procs({"procs": 1024}).spawn("workers", Worker)
workers.initialized.get()
calls = [workers.work.call() for _ in range(3)]
print(state.dashboard_url, flush=True)
sys.stdin.read()
"""


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1360, "height": 900})
        page.set_default_timeout(120_000)
        errors, addresses = [], []
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.on("console", lambda said: "Content Security" in said.text and errors.append(said.text))
        page.on("request", lambda request: addresses.append(request.url))
        yield page
        assert not errors
        assert all(address.startswith(("http://127.0.0.1:", "file:", "data:")) for address in addresses)
        assert not page.locator("main img, main b:not(.tile b), main a").count()
        browser.close()


def shoot(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"), full_page=True)


def opened(page, kind, replica):
    row = page.locator("details").filter(
        has=page.locator(".pill", has_text=kind), has_text=f"replica {replica}"
    )
    row.first.locator("summary").click()
    return row.first


def zoom(page, chart, first, last):
    box = page.locator(f"#{chart} .nsewdrag").first.bounding_box()
    page.mouse.move(box["x"] + first * box["width"], box["y"] + box["height"] / 2)
    page.mouse.down()
    page.mouse.move(box["x"] + last * box["width"], box["y"] + box["height"] / 2, steps=4)
    page.mouse.up()
    page.locator("#whole").wait_for()


def test_a_crash_a_straggler_and_a_hang_are_traced_from_the_page(page, troubled, tmp_path):
    run = troubled("--procs-per-replica", 2)
    visitor = Visitor(run.output)
    page.goto(visitor.url)
    page.locator("#phase", has_text="Training").wait_for()

    (tmp_path / "crash-1-1").touch()
    crash = opened(page, "crash", 1)
    crash.get_by_text("recovered").wait_for()
    assert f"replica 1, rank 1 on {os.uname().nodename}" in crash.inner_text()
    assert f"ValueError: bad record {MARKUP}" in crash.locator(".cause").inner_text()
    assert f"about to read {MARKUP}" in crash.locator(".log").inner_text()
    assert "heal " in crash.locator(".keys").inner_text()
    shoot(page, "crash")
    crash.get_by_text("Logs of replica 1").click()
    page.get_by_label("Rank").fill("1")
    page.get_by_label("Text").fill("about to")
    page.locator(".lines > div > div:only-child", has_text=MARKUP).wait_for()
    shoot(page, "logs")

    (tmp_path / "crawl-0-1").touch()
    page.get_by_role("tab", name="Faults").click()
    straggler = opened(page, "straggler", 0)
    assert straggler.locator("h3:has(+ pre:has-text('read_from_a_slow_disk'))").inner_text().endswith("[1]")
    assert "replica 0, rank 1" in straggler.inner_text()
    shoot(page, "straggler")
    (tmp_path / "crawl-0-1").unlink()

    (tmp_path / "hang-2-1").touch()
    page.get_by_text("Light or dark").click()
    page.get_by_role("tab", name="Faults").click()
    hang = opened(page, "hang", 2)
    assert hang.locator("h3:has(+ pre:has-text('wait_for_a_dead_disk'))").inner_text().endswith("[1]")
    assert "replica 2, rank 1" in hang.inner_text()
    shoot(page, "hang")
    hang.get_by_text("Stacks of replica 2").click()
    page.locator("#panel > pre", has_text="wait_for_a_dead_disk").wait_for()
    page.get_by_role("tab", name="Faults").click()
    hang.get_by_text("Processes of replica 2").click()
    page.locator("tr.actor").first.wait_for()
    shoot(page, "tree")

    metrics = visitor.get("/metrics")[1]
    assert 'viceroy_replicas{state="left out"} 1.0' in metrics
    subprocess.run(["promtool", "check", "metrics"], input=metrics, text=True, check=True)
    run.close()
    page.locator("#notice", has_text="does not answer").wait_for()
    assert page.title() == "run · Viceroy"


def test_a_report_of_two_runs_needs_no_server(page, tmp_path):
    calm, stormy = FakeLog(tmp_path / "calm"), FakeLog(tmp_path / "<a href='x'>stormy<b>")
    calm.commits(300, gap=0.9)
    for replica in (0, 2, 1, 2, 3):
        stormy.commits(50)
        stormy.crash(replica, MARKUP)
    for fake in (calm, stormy):
        fake.add("run_finished", step=fake.step)
    assert command("report", calm.write(), stormy.write()).returncode == 0
    page.goto((calm.folder / "report.html").as_uri())
    page.get_by_label("Run", exact=True).select_option(index=1)
    assert page.evaluate("loss.data.filter((trace) => trace.name == 'loss').length") == 2
    assert page.locator("details").count() == 5
    page.locator("#lanes .point").first.hover(force=True)
    page.locator("#lanes .hovertext").wait_for()
    shoot(page, "report")
    zoom(page, "loss", 0.1, 0.3)
    assert page.locator("details").count() == 1
    page.get_by_label("Horizontal axis").select_option("step")
    page.set_viewport_size({"width": 420, "height": 800})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 420")


def test_a_million_steps_are_drawn_from_a_few_points_and_zooming_brings_more(page, tmp_path):
    fake = FakeLog(tmp_path / "long", replicas=32)
    for fault in range(1100):
        fake.commits(901)
        fake.crash(fault * 7 % 32)
        fake.write()
    fake.add("run_finished", step=fake.step)
    serve = [sys.executable, "-m", "viceroy", "dashboard", fake.write(), "--listen", "0"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
        try:
            visitor = Visitor(server.stdout.readline())
            page.goto(visitor.url)
            page.locator(".tile", has_text="1,001,000").wait_for()
            page.locator("#phase", has_text="Finished").wait_for()
            assert len(visitor.get("/api/run")[1]) < 600_000
            assert not page.locator("#partial").inner_text()
            shoot(page, "million")
            zoom(page, "lanes", 0.5, 0.52)
            page.wait_for_function("() => loss.data[3].x[1] - loss.data[3].x[0] < 60 / 3600")
            shoot(page, "million-zoomed")
        finally:
            server.kill()


def test_the_stuck_one_of_1024_procs_comes_first(page, tmp_path):
    (tmp_path / "crowd.py").write_text(CROWD)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "crowd.py"], cwd=tmp_path, **pipes) as program:
        try:
            page.goto(Visitor(program.stdout.readline()).url)
            first = page.locator("tbody tr:nth-child(3)", has_text="work, for")
            cells = first.locator("td")
            assert [cells.nth(n).inner_text() for n in (0, 1, 4)] == ["workers", "777", "2"]
            assert page.locator("tbody tr").count() <= 400
            if folder := os.environ.get("SCREENSHOTS"):
                page.screenshot(path=Path(folder, "crowd.png"))
        finally:
            program.kill()
