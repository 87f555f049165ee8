import re

from ..support.processes import ROOT


def code_in(page):
    """List the Python blocks of a how-to page."""
    text = (ROOT / "docs" / "how-to" / f"{page}.md").read_text()
    return re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
