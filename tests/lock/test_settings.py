import ssl
from datetime import timedelta

import pytest

from celery_redlock import ConfigurationError, Redlock
from celery_redlock._node.settings import Settings


@pytest.mark.parametrize(
    "typed",
    [
        "redis://a,redis://b:7",
        " redis://a , redis://b:7 ,\n",
        "redis://a redis://b:7",
        [" redis://a", "REDIS://b:7/0 ", ""],
        ("redis://a:6379/?socket_timeout=900&decode_responses=yes", "redis://b:7"),
    ],
)
def test_nodes_as_people_type_them(typed):
    assert Settings.parse(typed) == Settings.parse(["redis://a", "redis://b:7"])


def test_durations_and_switches_as_people_type_them():
    assert Settings.parse("redis://a", ttl=" 45 ", restart_guard="False") == Settings.parse(
        "redis://a", ttl=timedelta(seconds=45), restart_guard=False
    )
    assert Settings.parse("redis://a", restart_guard=" on").restart_guard is None
    assert Settings.parse("redis://a", restart_guard="7.5").restart_guard == 7.5


def test_urls_carry_credentials_and_tls_options():
    (node,) = Settings.parse("rediss://me:a,b%40c@host/3?ssl_cert_reqs=CERT_NONE").nodes
    assert node.tls
    assert node.options == {
        "username": "me",
        "password": "a,b@c",
        "db": 3,
        "ssl_cert_reqs": ssl.CERT_NONE,
    }


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ([], "No lock nodes"),
        (None, "must be URLs"),
        ("localhost:6379", "must start with"),
        ("amqp://u:s3cret@a", "must start with"),
        ("redis://:s3cret@a:port", "malformed"),
        ("redis://u:s3cret/x@a", "malformed"),
        ("redis://:s3cret#x@a", "malformed"),
        ("redis://a/zero?password=s3cret", "database number"),
        ("redis://a,b", "one host"),
        ("redis://a?pasword=s3cret", "Did you mean 'password'"),
        ("redis://a?ssl_ca_certs=x", "rediss://"),
        ("redis://a;redis://b", "alternatives"),
        ("redis://a/0, redis://:s3cret@A:6379/1", "listed twice"),
        ("redis://localhost redis://127.0.0.1", "listed twice"),
        ("sentinel://a;sentinel://b", "master_name"),
        ("redis+cluster://a/1", "only database 0"),
    ],
)
def test_bad_nodes_are_refused_with_the_cause_and_no_password(nodes, cause):
    with pytest.raises(ConfigurationError, match=cause) as caught:
        Redlock(nodes)
    assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize(
    "setting",
    [
        *({"ttl": value} for value in (0, -1, "soon", None, True, float("nan"), float("inf"))),
        {"prefix": ""},
        {"prefix": "a{}b"},
        {"restart_guard": "maybe"},
        {"node_timeout": 11},
        {"node_options": "ssl"},
    ],
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ConfigurationError, match=next(iter(setting))):
        Redlock("redis://a", **setting)


@pytest.mark.parametrize("option", [{"limit": 0}, {"limit": 1001}, {"limit": 1.5}, {"wait": -1}])
def test_a_bad_argument_is_named(option):
    with pytest.raises(ConfigurationError, match=next(iter(option))):
        Redlock("redis://a").lock("k", **option)
