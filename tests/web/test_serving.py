"""Who gets an answer, alone and inside a project's own app."""

import re
import sys
import textwrap

import pytest
from werkzeug.test import Client

from celery_redlock import ConfigurationError

from ..examples.programs import run
from ..support.processes import ROOT
from ..test_docs import code

PAGE = "docs/how-to/see-it-in-a-browser.md"


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *((host, 200) for host in ("localhost:5556", "127.0.0.1", "[::1]:80", "10.0.0.7:5556")),
        *((host, 200) for host in ("OPS.example:1", "ops.example.", "in.test", "a.in.test")),
        *((host, 400) for host in ("other.example", "localhost.example", "127.0.0.1.example")),
        *((host, 400) for host in ("login.test", "a.ops.example", "a@localhost", "")),
    ],
)
def test_the_host_header_is_checked(staged, read, host, status):
    reader = read(hosts=["ops.example", ".in.test"]).look()
    for path in ("/", "/metrics", "/static/page.css"):
        with reader.get(path, headers={"Host": host}) as reply:
            assert reply.status_code == status


@pytest.mark.parametrize("options", [{"hosts": ["http://a"]}, {"hosts": "a:80"}, {"interval": 0}])
def test_bad_options_are_refused(read, options):
    with pytest.raises(ConfigurationError, match="must be"):
        read(**options)


def test_it_only_reads_and_loads_nothing_from_elsewhere(reader):
    client = reader.look().web.test_client()
    assert {client.open("/", method=m).status_code for m in ("POST", "PUT", "DELETE")} == {405}
    assert client.get("/?key=%ff").status_code == 400
    reply = client.get("/")
    assert "default-src 'none'" in reply.headers["Content-Security-Policy"]
    assert not re.search(r'(href|src|action)="(/|\w+:)', reply.text)


def test_the_flask_recipe_keeps_it_behind_a_login(staged, read, monkeypatch):
    flask = pytest.importorskip("flask")
    monkeypatch.setattr("celery_redlock.web.create_app", lambda _, **given: read(**given).web)
    names = {"site": flask.Flask("site"), "app": None, "is_staff": lambda request: request.args}
    exec(code(PAGE)[1], names)
    client = Client(names["site"])
    assert client.get("/locks/").status_code == 403
    assert client.get("/locks?staff=1").location.endswith("/locks/?staff=1")
    assert "redlock_backlog" in client.get("/locks/metrics?staff=1").text


def test_the_django_recipe_keeps_it_behind_a_login(tmp_path):
    program = """
        from types import SimpleNamespace
        import celery, django
        from django.conf import settings
        from django.contrib import admin
        from django.test import Client
        from django.urls import path

        def log_in(respond):
            def middleware(request):
                request.user = SimpleNamespace(is_active=True, is_staff="Staff" in request.headers)
                return respond(request)
            return middleware

        settings.configure(
            ROOT_URLCONF=__name__, MIDDLEWARE=[f"{__name__}.log_in"], ALLOWED_HOSTS=["testserver"],
            SECRET_KEY="test", INSTALLED_APPS=[
                f"django.contrib.{name}" for name in ("admin", "auth", "contenttypes")
            ],
        )
        django.setup()
        app = celery.Celery("shop", broker="memory://")
        app.conf.redlock_nodes = "memory://"
        urlpatterns = [path("admin/", admin.site.urls)]
        exec(RECIPE)
        staff = Client(headers={"Staff": "yes"})
        print(Client().get("/locks/").url)
        print(staff.get("/locks/", headers={"Host": "other.example"}).status_code)
        print(staff.get("/locks/static/page.css")["Content-Type"])
        while b"Nobody holds it" not in staff.get("/locks/?key=k").content:
            pass
    """
    program = f"RECIPE = {code(PAGE)[0]!r}\n{textwrap.dedent(program)}"
    printed = run(tmp_path, sys.executable, "-c", program, PYTHONPATH=str(ROOT))
    assert "/admin/login/?next=/locks/\n" in printed
    assert "\n400\ntext/css" in printed
