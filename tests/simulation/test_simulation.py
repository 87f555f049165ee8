"""The protocol keeps its promises in simulation, and each of its safeguards is needed."""

import pytest

from celery_redlock._lease import target
from celery_redlock._node import link
from celery_redlock._quorum import locking
from celery_redlock._quorum.rules import SHARED

from .__main__ import main
from .checks import findings
from .history import History


def is_caught(kind, **options):
    histories = (History(seed, **options) for seed in range(5000))
    return any(finding.kind == kind for history in histories for finding in findings(history))


@pytest.mark.parametrize("nodes", [1, 3, 5])
def test_leases_exclude_and_tokens_rise(nodes):
    histories = [History(seed, nodes=nodes) for seed in range(200)]

    assert {history.seed: found for history in histories if (found := findings(history))} == {}
    # A protocol that granted nothing would pass the checks too.
    holdings = [holding for history in histories for holding in history.holdings]
    assert sum(holding.token is not None for holding in holdings) > 150
    assert sum(holding.renewals for holding in holdings) > 100
    assert sum(len(holding.attempt.keys) > 1 for holding in holdings) > 30
    assert sum(max(holding.attempt.slots) > 0 for holding in holdings) > 30
    assert sum(SHARED in holding.attempt.limits for holding in holdings) > 20
    assert sum(len(history.starts) for history in histories) > 200
    assert sum(history.aftermath is not None for history in histories) > 20


def test_a_seed_fixes_the_history():
    def told(seed):
        return [(each.client, each.start, each.end, each.token) for each in History(seed).holdings]

    first = [told(seed) for seed in range(30)]
    assert [told(seed) for seed in reversed(range(30))] == first[::-1]
    assert first[0] != first[1]


@pytest.mark.parametrize("nodes", [1, 3, 5])
def test_without_the_drift_margin_leases_overlap(nodes, monkeypatch):
    monkeypatch.setattr(locking, "drift", lambda duration: 0.0)
    assert is_caught("overlap", nodes=nodes)


@pytest.mark.parametrize("nodes", [1, 3, 5])
def test_without_the_restart_guard_leases_overlap(nodes):
    assert is_caught("overlap", nodes=nodes, restart_guard=False)


@pytest.mark.parametrize("nodes", [3, 5])
def test_without_the_confirmation_round_tokens_fall(nodes, monkeypatch):
    ask = locking.Locking._fence

    def only_draw(self, attempt, token):
        return [token] * nodes if token else (yield from ask(self, attempt, token))

    monkeypatch.setattr(locking.Locking, "_fence", only_draw)
    assert is_caught("token order", nodes=nodes)


@pytest.mark.parametrize("nodes", [3, 5])
def test_with_a_count_on_each_node_a_rate_is_exceeded(nodes, monkeypatch):
    def won_on_any_terms(self, replies):
        grants = [reply for reply in replies if type(reply) is list and reply[0] == 1]
        return tuple(min(grants)[1:]) if len(grants) > nodes // 2 else None

    monkeypatch.setattr(locking.Locking, "_won", won_on_any_terms)
    assert is_caught("rate", nodes=nodes)


def test_without_its_margin_a_rate_is_exceeded(monkeypatch):
    exact = target.rate_rule
    monkeypatch.setattr(
        target, "rate_rule", lambda *rule: exact(*rule)._replace(term=round(rule[2] * 1e6))
    )
    assert is_caught("rate")


def test_a_link_that_outlives_an_interrupt_mixes_up_replies(monkeypatch):
    monkeypatch.setattr(link, "INTERRUPTED", None)
    assert is_caught("transport")


def test_the_command_fails_on_a_finding_and_names_its_seed(monkeypatch, capsys):
    assert main(["--histories", "3", "--trace"]) == 0
    assert "Findings: 0" in capsys.readouterr().out

    monkeypatch.setattr(locking, "drift", lambda duration: -duration)
    assert main(["--histories", "30"]) == 1
    assert capsys.readouterr().out.startswith("seed ")
