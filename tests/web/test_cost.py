"""Readers cost Redis nothing, never wait for it, and cannot make memory grow."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from celery_redlock._base.clock import now
from celery_redlock.web import charts
from celery_redlock.web.history import Timelines, Trend

from ..support.waiting import until
from .states import holder, key


@pytest.fixture
def gate():
    gate = threading.Event()
    yield gate
    gate.set()


def test_ten_readers_share_one_survey_and_one_look_up(staged, reader):
    def browse(_):
        reader.watch.latest(30)
        get = reader.web.test_client().get
        return [get(url).status_code for url in ("/", "/?key=k", "/?q=id", "/?q=k*", "/metrics")]

    with ThreadPoolExecutor(10) as browsers:
        assert list(browsers.map(browse, range(10))) == [[200] * 5] * 10
    assert staged.calls == dict.fromkeys(["keys", "queues", "nodes", "doctor", "key", "waiter"], 1)


def test_different_questions_are_bounded_too(staged, reader):
    staged.states = [key(f"k{n}", holder()) for n in range(50)]
    reader.look()
    assert all("has held it" in reader.page(key=state.key) for state in staged.states)
    assert staged.calls["key"] == 32


def test_pages_do_not_wait_for_a_server_that_hangs(staged, reader, gate, monkeypatch):
    monkeypatch.setattr("celery_redlock.web.app._SCRAPE_PATIENCE", 0)
    monkeypatch.setattr("celery_redlock.web.lookups._PATIENCE", 0)
    staged.states, staged.fails = [key("k", holder())], {"keys": gate.wait}
    assert "Taking the first look" in reader.page()
    assert reader.get("/metrics").status_code == 503
    gate.set()
    reader.look()
    gate.clear()
    staged.fails = {"key": gate.wait, "waiter": gate.wait}
    assert "has held it" in reader.page(key="k")
    assert "The search is incomplete" in reader.page(q="id-9")


def test_a_look_up_is_made_again_after_an_interval(staged, reader, monkeypatch):
    assert "Nobody holds it" in reader.look().page(key="k")
    staged.states = [key("k", holder())]
    monkeypatch.setattr("celery_redlock.web.lookups.now", lambda: now() + 3601)
    assert "has held it" in reader.page(key="k")


def test_old_figures_are_called_old(reader, monkeypatch):
    assert "These figures are" not in reader.look().page()
    monkeypatch.setattr("celery_redlock.web.survey.now", lambda: now() + 86_400)
    assert "These figures are 1 d old" in reader.page()


def test_looking_starts_with_a_request_and_stops_without_any(staged, read):
    reader = read(interval=0.1)
    assert not staged.calls
    reader.watch.idle_after = 0
    reader.watch.latest(0)
    until(lambda: any(point.backlog is None for point in reader.watch.trend.points))
    assert staged.calls["keys"] == 1
    reader.watch.idle_after = 600
    until(lambda: "No key is in use" in reader.page() and staged.calls["keys"] > 2)


def test_the_trend_keeps_its_start_its_peak_and_its_outage_in_bounded_memory():
    trend = Trend()
    for at in range(2000):
        trend.note(at, None if 900 < at < 1000 else 77 if at == 333 else 1)
    assert len(trend.points) == 300
    curve = charts.curve(trend.points)
    assert (curve.seconds, curve.peak, curve.top, curve.line.count("M")) == (1999, 77, 80, 2)


def test_timelines_are_bounded():
    timelines = Timelines()
    for n in range(2500):
        timelines.note(key(f"k{n}", holder()), now())
        timelines.note(key("busy", holder(lease_id=f"{n}")), now())
    assert not timelines.of("k0")
    assert [int(span.holder.lease_id) for span in timelines.of("busy")] == [*range(2499, 2479, -1)]
