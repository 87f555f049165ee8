"""The default node is the broker's Redis, reached as kombu reaches it."""

import ssl

import kombu
import pytest
from celery import Celery
from redis.credentials import CredentialProvider

from celery_redlock import ConfigurationError, LockUnavailable, Redlock

from ..support.looking import granted, holders
from ..support.proxy import Proxy
from ..support.topologies import tls_server


class Provider(CredentialProvider):
    def get_credentials(self):
        return "locks", "secret"


@pytest.fixture
def make_app(prefix, stack):
    def make_app(url, **conf):
        app = stack.enter_context(Celery(set_as_current=False))
        app.conf.update(broker_url=url, redlock_prefix=prefix, redlock_restart_guard=False, **conf)
        return app

    return make_app


def works(app):
    """Say whether kombu reaches the broker, and check that the locks agree."""
    try:
        with app.connection_for_write() as connection:
            reached = connection.channel().client.ping()
    except connection.connection_errors:
        reached = False
    try:
        assert granted(Redlock.for_app(app)) == reached
    except ConfigurationError:
        assert not reached
    return reached


def test_tls_means_what_it_means_to_kombu(make_app, stack, tmp_path):
    _, port, certificate = tls_server(stack, tmp_path)
    place, trusting = f"localhost:{port}", {"ssl_cert_reqs": ssl.CERT_NONE}
    assert works(make_app(f"rediss://{place}"))
    assert works(make_app(f"rediss://{place}", broker_use_ssl={"ssl_cert_reqs": None}))
    assert works(make_app(f"redis://{place}", broker_use_ssl={"ssl_cert_reqs": None}))
    assert works(make_app(f"redis://{place}?ssl_cert_reqs=none"))
    assert works(make_app(f"rediss://{place}?ssl_ca_certs={certificate}"))
    assert not works(make_app(f"rediss://{place}?ssl_cert_reqs=required"))
    assert not works(
        make_app(f"rediss://{place}?ssl_check_hostname=false", broker_use_ssl=trusting)
    )


@pytest.mark.parametrize(
    ("url", "conf"),
    [
        ("REDIS://127.0.0.1:{}", {}),
        ("redis://:{}/", {}),
        ("redis://127.0.0.1:{}/3?heartbeat=5&connect_timeout=2", {}),
        ("redis://127.0.0.1:{};", {}),
        ("redis://127.0.0.1/1", {"broker_port": None}),
        ("127.0.0.1", {"broker_port": None, "broker_transport": "redis"}),
    ],
)
def test_other_spellings(make_app, steady, prefix, url, conf):
    port = steady[0].port
    app = make_app(url.format(port), **{name: value or port for name, value in conf.items()})
    assert str(port) in repr(Redlock.for_app(app))
    assert works(app)


def test_a_credential_provider_takes_the_place_of_a_password(make_app, servers):
    (node,) = servers(1, "user default off", "user locks on >secret ~* &* +@all")
    app = make_app(f"redis://me:old@127.0.0.1:{node.port}?credential_provider={__name__}.Provider")
    assert works(app) if kombu.VERSION >= (5, 6) else granted(Redlock.for_app(app))


@pytest.mark.parametrize("join", [list, ";".join])
def test_a_failover_list_of_one_servers_names(make_app, steady, stack, prefix, join):
    first = stack.enter_context(Proxy(steady[0].port))
    names = join([first.url, f"{steady[0].url}/5"])
    locks = Redlock.for_app(make_app(names))
    lease = locks.try_lock("k")
    first.refusing = True
    first.cut()
    newcomer = Redlock.for_app(make_app(names, redlock_node_timeout=3))
    assert newcomer.try_lock("k") is None
    lease.release()
    assert not holders(steady[:1], prefix, "k")
    assert granted(newcomer)


def test_a_failover_list_of_different_servers_gives_no_second_holder(make_app, steady, stack):
    first = stack.enter_context(Proxy(steady[0].port))
    names = [first.url, steady[1].url]
    lease = Redlock.for_app(make_app(names)).try_lock("k")
    first.refusing = True
    with pytest.raises(LockUnavailable, match="not known to be the same server"):
        Redlock.for_app(make_app(names, redlock_node_timeout=3)).try_lock("k")
    assert lease.held
    lease.release()
