"""Owners: the random name of one attempt, with a description of who made it."""

import json
import os
import socket
from collections.abc import Sequence
from typing import NamedTuple

from .._base.chance import new_name


class Holder(NamedTuple):
    """Who holds a key, as written into the owner."""

    host: str
    pid: int
    task: str | None = None
    task_id: str | None = None
    #: Names its app, queue and tenant, where a call could be dropped in its favour.
    scope: str = ""

    def __str__(self) -> str:
        process = f"{self.host} (pid {self.pid})"
        return f"{self.task}[{self.task_id}] on {process}" if self.task else process

    @classmethod
    def label(
        cls, task: str | None = None, task_id: str | None = None, host: str = "", scope: str = ""
    ) -> bytes:
        """Describe this process, and the task that it runs, for `new_owner`."""
        host = host or socket.gethostname()
        # The scripts take the last item for the task id.
        more = f', "{scope}", {quoted(task_id)}' if scope else ""
        return f"[{quoted(host)}, {os.getpid()}, {quoted(task)}, {quoted(task_id)}{more}]".encode()

    @classmethod
    def of(cls, owner: bytes) -> Holder:
        """Read the description in an owner."""
        return cls(*json.loads(owner.partition(b" ")[2])[: len(cls._fields)])


def quoted(text: str | None) -> str:
    """Write text as it stands in an owner."""
    return "null" if text is None else json.encoder.encode_basestring_ascii(str(text))


def new_owner(label: bytes, workflows: Sequence[str] = ()) -> bytes:
    """Make an owner that no other attempt has.

    That of a step begins as those of its `workflows` all do, and goes on to name each.
    """
    name = new_name()
    if workflows:
        name = workflows[0][:12] + name[:12] + "".join(each[12:24] for each in workflows)
    return name.encode() + b" " + label


def workflow_owner(entry: bytes) -> bytes:
    """Make the owner of a workflow. It begins as that of the lease which hands it its keys."""
    return entry[:12] + new_name(6).encode() + b" " + entry.partition(b" ")[2]


def share_a_workflow(owner: bytes, other: bytes) -> bool:
    """Say whether two owners are of one workflow, or its steps."""
    return owner[:12] == other[:12]
