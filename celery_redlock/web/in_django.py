"""The app as a Django view, so that Django's middleware and login come before it."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

from celery import Celery
from werkzeug.test import EnvironBuilder, run_wsgi_app
lazy from django.http import HttpResponse  # Django is optional

from .app import create_app


def django_view(
    app: Celery, *, interval: float | timedelta = 2.0, app_name: str | None = None
) -> Callable[..., Any]:
    """Make a view for `re_path(r"^locks/(?P<path>.*)$", ...)`. Wrap it in your login.

    `ALLOWED_HOSTS` checks the Host header. The arguments are those of `create_app`.
    """
    web = create_app(app, hosts=["*"], interval=interval, app_name=app_name)

    def view(request: Any, path: str = "") -> Any:
        environ = EnvironBuilder(method=request.method).get_environ()
        environ["HTTP_HOST"] = request.get_host()
        environ["PATH_INFO"] = f"/{path}".encode().decode("latin-1")
        environ["QUERY_STRING"] = request.META.get("QUERY_STRING", "")
        body, status, headers = run_wsgi_app(web, environ, buffered=True)
        return HttpResponse(b"".join(body), status=int(status[:3]), headers=dict(headers))

    return view
