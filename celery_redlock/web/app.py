"""The WSGI app and its routes."""

from collections.abc import Iterable
from datetime import timedelta
from functools import partial
from urllib.parse import parse_qsl

from celery import Celery
from flask import Flask, Response, abort, render_template, request

from .._base.forks import PerProcess
from .._base.values import seconds
from ..inspect import Inspector
from . import charts, explain, guard, metrics, text
from .watch import Watch

#: How many rows a list shows.
_ROWS = 50
#: Seconds for which a page, and a scrape, waits for the first survey.
_PAGE_PATIENCE, _SCRAPE_PATIENCE = 0.4, 5.0


def create_app(
    app: Celery,
    *,
    hosts: Iterable[str] = (),
    interval: float | timedelta = 2.0,
    app_name: str | None = None,
) -> Flask:
    """Make a WSGI app that serves the page and `/metrics`. It has no login of its own.

    Args:
        app: The Celery app whose locks it shows.
        hosts: Host names to answer to, besides `localhost` and IP addresses. `.example.com`
            includes subdomains, and `*` stands for any.
        interval: Seconds between looks at the nodes and the broker.
        app_name: What follows `celery -A` in the commands that it shows. By default `app.main`.
    """
    interval = seconds("interval", interval, least=0.1)
    watch = PerProcess(lambda: Watch(Inspector(app), interval))
    web = Flask(__name__)
    web.extensions["redlock"] = watch
    guard.install(web, hosts)
    name = app_name or app.main or "proj"
    web.jinja_options = {"finalize": text.shown, "trim_blocks": True, "lstrip_blocks": True}
    web.jinja_env.add_extension("jinja2.ext.loopcontrols")
    web.jinja_env.filters.update(duration=text.duration, number=text.number, link=text.key_link)
    web.jinja_env.globals.update(
        app_name=name,
        interval=interval,
        rows=_ROWS,
        charts=charts,
        explain=explain,
        commands=partial(explain.commands, name),
    )
    web.add_url_rule("/", "page", lambda: _page(watch()))
    web.add_url_rule("/metrics", "metrics", lambda: _metrics(watch()))
    return web


def _page(watch: Watch) -> str:
    """Every view has the one path, so that relative links work wherever the app is mounted."""
    asked = _parameters()
    key, query = asked.get("key"), asked.get("q", "").strip()
    survey = watch.latest(_PAGE_PATIENCE)
    render = partial(render_template, survey=survey, query=query)
    if survey is None:
        return render("starting.html")
    if key:
        state = watch.key(key, survey)
        return render("key.html", name=key, key=state, spans=watch.timelines.of(key))
    if query:
        waiter = None if "*" in query else watch.waiter(query)
        return render(
            "search.html",
            keys=survey.matching(query),
            held=survey.held_by(query),
            waiter=waiter,
            awaited=watch.key(waiter.value.key, survey) if waiter and waiter.value else None,
        )
    return render("overview.html", points=watch.trend.points)


def _metrics(watch: Watch) -> Response:
    if survey := watch.latest(_SCRAPE_PATIENCE):
        return Response(metrics.render(survey), content_type=metrics.CONTENT_TYPE)
    return Response("The first look has not finished.\n", 503, mimetype="text/plain")


def _parameters() -> dict[str, str]:
    """Unlike `request.args`, keep the lone surrogates that a key may have."""
    try:
        return dict(parse_qsl(request.query_string.decode(), errors="surrogatepass"))
    except UnicodeError:
        abort(400, "The query is not UTF-8.")
