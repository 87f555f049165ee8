"""What the page says of constructed states."""

import html
import re
import shlex

import pytest

from celery_redlock import LockUnavailable
from celery_redlock.inspect import (
    Finding,
    PauseState,
    PlaceState,
    QueueState,
    RateState,
    WaiterState,
)

from .reading import words
from .states import holder, key, node

PAUSE = PauseState("ann@laptop", 90, None)
FIRST = PlaceState("shop.apply", "id-first", "events", "waiting to retry", 75)


def commands(reader, name):
    markup = reader.get("/", query_string={"key": name}).text
    return [shlex.split(html.unescape(line)) for line in re.findall("<code>(.*?)</code>", markup)]


def test_an_idle_app_says_so(reader):
    page = reader.look().page()
    assert "No key is in use" in page
    assert "Nothing to fix" in page
    assert "Nodes voting 1 of 1" in page


def test_the_busiest_keys_come_first_with_their_use(staged, reader):
    staged.backlogs = (QueueState("celery", 1203, 200),)
    staged.states = [
        key("a:held", holder()),
        key("b:paused", pause=PAUSE),
        key("c:rate", in_line=3, longest_wait=4, rates=(RateState(100, 60, 100, 2),)),
        key("d:limit", holder(limit=2), holder(limit=2), in_line=1200, longest_wait=200),
    ]
    page = reader.look().page()
    assert "Calls in backlog 1,203 Longest wait 3 min 20 s Keys held 2 Keys paused 1" in page
    assert (
        "d:limit full 1,200 3 min 20 s 2 of 2 shop.settle for 12 s "
        "c:rate at its rate 3 4.0 s 100 of 100 per minute "
        "b:paused paused – – – a:held held"
    ) in page


def test_a_long_list_is_cut_short(staged, reader):
    staged.states = [key(f"k:{n}", in_line=n) for n in range(1, 1001)]
    page = reader.look().page()
    assert re.findall(r"k:(\d+)", page) == [str(n) for n in range(1000, 950, -1)]
    assert "The busiest 50 of 1,000" in page


@pytest.mark.parametrize(
    ("state", "reason"),
    [
        (key("k", holder()), "shop.settle on w1@web1 has held it for 12 s."),
        (key("k", holder(task=None, task_id=None)), "A lock() call on w1@web1"),
        (key("k", holder(limit=2), holder(limit=5)), "All 2 slots are taken"),
        (key("k", holder(limit=2), in_line=1), "wait for a worker with a free slot"),
        (key("k", holder(limit=None), holder(limit=None)), "In use 2 readers"),
        (key("k", holder(limit=None)), "Readers hold it."),
        (key("k", holder(state="between steps")), "its next step has not started"),
        (key("k", holder(state="stopping")), "has been told to stop"),
        (key("k", holder(state="minority")), "Nothing here keeps a call back."),
        (key(cooldown_left=8), "allows the next start in 8.0 s"),
        (key(rates=(RateState(5, 0.5, 5, 0.25),)), "5 per 0.5 s is used up"),
        (key(rates=(RateState(5, 3600, 2, 0),)), "2 of 5 per hour"),
        (key(pause=PAUSE), "ann@laptop paused it 1 min 30 s ago. Nothing starts until resumed."),
        (key(pause=PauseState("ann", 1, 7200)), "Nothing starts for 2 h more."),
        (key(first=FIRST), "the first, shop.apply, is waiting to retry."),
        (key(first=FIRST), "Task id id-first Queue events"),
        (key("other"), "Nobody holds it"),
    ],
)
def test_a_keys_view_says_why_calls_wait(staged, reader, state, reason):
    staged.states = [state]
    assert reason in reader.look().page(key="k")


def test_the_timeline_keeps_holders_that_have_gone(staged, reader):
    for name in ("earlier", "newer"):
        staged.states = [key("k", holder(lease_id=name, task=name, held_for=3))]
        reader.look()
    holders, timeline = reader.page(key="k").split("Timeline")
    assert "earlier" not in holders
    assert re.search(r"newer id-1 \d.* earlier id-1 ≥ ", timeline)


@pytest.mark.parametrize(
    ("state", "verbs"),
    [
        (key("k"), ["pause"]),
        (key("it's $(a) `key`; x", holder(), in_line=1), ["release", "pause", "purge"]),
        (key("k", pause=PAUSE, first=FIRST), ["resume", "skip"]),
        (key("a*", in_line=1), ["pause"]),
        (key("two\nlines", holder(), in_line=1), []),
    ],
)
def test_commands_are_those_that_apply_and_touch_only_that_key(staged, read, state, verbs):
    staged.states = [state]
    shown = commands(read(app_name="proj.celery").look(), state.key)
    assert shown == [["celery", "-A", "proj.celery", "redlock", v, state.key] for v in verbs]


def test_a_key_is_never_taken_for_an_option(reader):
    assert commands(reader.look(), "--yes")[0][-2:] == ["--", "--yes"]


@pytest.mark.parametrize(
    ("query", "found"),
    [("acc:*", "acc:17 acc:1"), ("*:1", "acc:1"), (" acc:1 ", "acc:1 acc:17"), ("[", "acc[")],
)
def test_search_takes_a_pattern_or_part_of_a_key(staged, reader, query, found):
    staged.states = [key("acc:1", in_line=1), key("acc:17", in_line=2), key("acc[")]
    assert re.findall(r"acc\S+", reader.look().page(q=query).split("Matching")[1]) == found.split()


def test_search_takes_a_task_id(staged, reader):
    staged.states = [key("k", holder(), in_line=5)]
    staged.waiters = {"id-2": WaiterState("shop.settle", "id-2", "celery", "k", 30, 4)}
    assert "This call holds k" in reader.look().page(q="id-1")
    page = reader.page(q="id-2")
    assert "This call waits for k held shop.settle on w1@web1" in page
    assert "Waited 30 s Ahead of it 4" in page
    assert "No key or call matches" in reader.page(q="id-3")
    assert "No key in use matches" in reader.page(q="id-*")


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ('<b onclick="x">\'&amp;{{7*7}}', '<b onclick="x">\'&amp;{{7*7}}'),
        ("a/../b?c=d&e#f+g %41 é", "a/../b?c=d&e#f+g %41 é"),
        ("\x00\n\u202e\ud800", r"\x00\n\u202e\ud800"),
    ],
    ids=["markup", "url", "unprintable"],
)
def test_names_stay_text_and_their_links_lead_to_them(staged, reader, name, shown):
    staged.states = [key(name, holder(task=name, task_id=name, worker=name))]
    staged.findings = (Finding("error", name, name, name),)
    staged.backlogs = (QueueState(name, 1, 1),)
    overview = reader.look().get("/").text
    (link,) = re.findall(r'href="(\?key=.*?)"', overview)
    views = [reader.get("/" + link.replace("key", by, 1)).text for by in ("key", "q")]
    for markup in (overview, *views):
        assert "<b onclick" not in markup
        assert shown in words(markup)
    assert f"{shown} on {shown} has held it" in words(views[0])
    assert reader.metrics()["redlock_held_keys"] == 1


def test_nodes_show_their_guard_and_the_doctor_its_findings(staged, reader):
    reader.look()
    down = node("c", reachable=False, voting=False, latency=None)
    staged.healths = (node("a"), node("b", guarded_for=21), down)
    staged.findings = (Finding("warning", "c", "It is down.", "Start it."),)
    page = reader.look().page()
    assert "No new lock is granted for 21 s" in page
    assert "b Restart guard: 21 s left" in page
    assert "c down Doctor c It is down. Start it. warning" in page


def test_an_outage_is_never_shown_as_an_idle_app(staged, reader):
    staged.fails = dict.fromkeys(["keys", "queues", "waiter"], LockUnavailable("It is away"))
    page = reader.look().page()
    assert "The lock nodes cannot be read It is away" in page
    assert "The broker cannot be read" in page
    assert "Calls in backlog – Longest wait – Keys held –" in page
    assert "Keys are unknown" in page
    assert "This key is unknown" in reader.page(key="k")
    assert "The search is incomplete" in reader.page(q="id-1")
    staged.fails = {}
    assert "cannot be read" not in reader.look().page()


def test_the_text_of_a_foreign_error_stays_in_the_log(staged, reader, caplog):
    staged.fails = {"doctor": ImportError("hunter2")}
    page = reader.look().page()
    assert "The doctor could not finish The look-up raised ImportError" in page
    assert "hunter2" not in page
    assert "hunter2" in caplog.text
