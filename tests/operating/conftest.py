import pytest
from celery import Celery


@pytest.fixture
def make_app(prefix):
    """Make an app without workers on these servers or URLs."""

    def make_app(nodes, **conf):
        app = Celery("operated", set_as_current=False, broker="memory://")
        app.conf.update(
            {
                "redlock_nodes": [getattr(node, "url", node) for node in nodes],
                "redlock_prefix": prefix,
                "redlock_restart_guard": False,
                **conf,
            }
        )
        return app

    return make_app


@pytest.fixture
def app(make_app, steady):
    return make_app(steady[:3])
