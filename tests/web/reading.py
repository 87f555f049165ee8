"""Reading the app's answers as a person, or Prometheus, would."""

import html
import re
from urllib.request import ProxyHandler, Request, build_opener

from prometheus_client.parser import text_string_to_metric_families


def words(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def gauges(text):
    """Return each sample by its name, or by its name and its label's value."""
    samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
    return {(s.name, *s.labels.values()) if s.labels else s.name: s.value for s in samples}


def fetch(url, **headers):
    with build_opener(ProxyHandler({})).open(Request(url, headers=headers), timeout=30) as reply:
        return reply.read().decode()


class Reader:
    def __init__(self, web):
        self.web, self.watch = web, web.extensions["redlock"]()
        self.get = web.test_client().get

    def look(self):
        """Have a survey taken now. The app's own thread takes only the first."""
        self.watch.latest(30)
        self.watch.look()
        return self

    def page(self, **query):
        reply = self.get("/", query_string=query)
        assert reply.status_code == 200
        return words(reply.text)

    def metrics(self):
        return gauges(self.get("/metrics").text)
