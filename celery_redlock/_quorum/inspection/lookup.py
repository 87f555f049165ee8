"""Looking at the nodes, a small page at a time, and telling a holder to stop."""

import dataclasses
import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from ..._node.request import Request
from ..._node.script import pack
from ..claims import DELEGATED, EXPIRING, PUBLISHING, QUEUED, split_call
from ..votes import Quorum, script
from .states import (
    WAITING,
    ClaimState,
    HolderState,
    KeyState,
    Sighting,
    Tally,
    holders,
    key_state,
    standing,
)

_LOOK = script("records", "look")
_PEEK = script("peek")
_REVOKE = script("records", "revoke")

#: The COUNT of a step of a scan, and keys in a read. Either takes Redis a millisecond or two.
_PAGE, BATCH = 1000, 200
_CLAIM_STATES: dict[str, Literal["publishing", "queued", "replaced"]] = {
    PUBLISHING: "publishing",
    QUEUED: "queued",
    EXPIRING: "queued",
    DELEGATED: "replaced",
}


class Pattern:
    """Text in which `*` stands for any text. With `exact`, even that stands for itself."""

    def __init__(self, text: str, *, exact: bool = False) -> None:
        glob = re.sub(r"[\[?*]" if exact else r"[\[?]", r"[\g<0>]", text)
        self.matches = re.compile(fnmatch.translate(glob)).match
        #: Is part of every name that matches, be it a key or a claim.
        self.clue = max(re.split(r"[*:]", text), key=len).encode(errors="surrogatepass")


class Lookup:
    """Every method raises `LockUnavailable` unless a majority answers."""

    def __init__(self, quorum: Quorum) -> None:
        self._quorum = quorum
        # Links of its own, so that no lock's command queues behind a page; and a transport for
        # each node, because each has its own cursor.
        self._nodes = [
            Quorum(dataclasses.replace(quorum.settings, nodes=(address,)))
            for address in quorum.settings.nodes
        ]

    def find_keys(self, pattern: Pattern) -> list[str]:
        """Name the keys that have a record on any node. Some may be dead."""
        root, names = self._quorum.root, set()
        for page in self._scan((b"HSCAN", self._quorum.state_key), root, pattern):
            for field in page[::2]:
                kind, _, name = field[len(root) :].partition(b":")
                if kind in (b"lock", b"cooldown"):
                    names.add(name)
        return sorted(filter(pattern.matches, map(_text, names)))

    def find_claims(self, pattern: Pattern) -> list[str]:
        """Name the claimed calls whose task, unique key or `task:key` matches."""
        stem = self._quorum.key("claim", "")
        keys = {key for page in self._scan((b"SCAN",), stem, pattern) for key in page}
        return sorted(
            call
            for call in (_text(key[len(stem) :]) for key in keys)
            for task, _, key in [split_call(call)]
            if any(map(pattern.matches, (task, key, f"{task}:{key}")))
        )

    def keys(self, names: Sequence[str]) -> Iterator[KeyState]:
        """Read keys, free ones too."""
        key = self._quorum.key
        for start in range(0, len(names), BATCH):
            batch = names[start : start + BATCH]
            records, tally = self._look([key(k, n) for n in batch for k in ("lock", "cooldown")])
            for index, name in enumerate(batch):
                yield key_state(name, records[2 * index], records[2 * index + 1], tally)

    def runs(self, call: str) -> tuple[HolderState, ...]:
        """List the runs that equal calls collapse into."""
        records, tally = self._look([self._quorum.key("run", call)])
        return standing(holders(records[0], tally))

    def claims(self, calls: Sequence[str]) -> Iterator[ClaimState]:
        """Read claims. One that is on a minority keeps nothing out, and is left out."""
        for start in range(0, len(calls), BATCH):
            batch = calls[start : start + BATCH]
            answers, tally = self._poll(_PEEK([self._quorum.key("claim", c) for c in batch]))
            copies = defaultdict(list)
            for index, value, ms in (claim for answer in answers for claim in answer):
                kind, _due, nonce, task_id = value.split(b" ", 3)
                copies[index, nonce, task_id].append((ms, kind))
            for (index, nonce, task_id), seen in sorted(copies.items()):
                if tally.may_be_majority(len(seen)):
                    task, scope, unique_key = split_call(batch[index])
                    ms, kind = max(seen)
                    facts = (_CLAIM_STATES[kind.decode()], ms / 1000, len(seen), nonce.decode())
                    yield ClaimState(task, unique_key, _text(task_id), *facts, scope)

    def revoke(self, name: str, lease_ids: Sequence[str]) -> None:
        """Have the nodes refuse to renew these leases on a key."""
        self._poll(_REVOKE((self._quorum.state_key, self._quorum.key("lock", name)), *lease_ids))

    def _look(self, keys: list[bytes]) -> tuple[list[list[Sighting]], Tally]:
        answers, tally = self._poll(_LOOK((self._quorum.state_key, *keys)))
        records: list[list[Sighting]] = [[] for _ in keys]
        for now, *rows in answers:
            for index, kind, deadline, since, limit, owner in rows:
                began = int(since) // 1000 if kind in WAITING else int(since)  # a waiter's is µs
                # A waiter that holds another lease goes first by giving 0, so its age is unknown.
                age, left = max(now - (began or now), 0) / 1000, (int(deadline) - now) / 1000
                records[index].append(Sighting(kind, owner, age, left, limit))
        return records, tally

    def _scan(
        self, command: tuple[bytes, ...], stem: bytes, pattern: Pattern
    ) -> Iterator[list[bytes]]:
        """Walk all nodes side by side. Redis only narrows the search; the caller matches."""
        glob = b"%b*%b*" % (_literal(stem), _literal(pattern.clue))
        cursors = dict.fromkeys(range(len(self._nodes)), b"0")
        latest: dict[int, Any] = {}
        while cursors:
            replies = self._ask(
                {
                    i: pack((*command, at, "MATCH", glob, "COUNT", _PAGE))
                    for i, at in cursors.items()
                }
            )
            latest |= replies
            self._quorum.answers(list(latest.values()))
            pages = {i: reply for i, reply in replies.items() if type(reply) is list}
            cursors = {i: at for i, (at, _) in pages.items() if at != b"0"}
            yield from (page for _, page in pages.values())

    def _poll(self, command: bytes) -> tuple[list[Any], Tally]:
        quorum = self._quorum
        replies = list(self._ask(dict.fromkeys(range(quorum.size), command)).values())
        answers = quorum.answers(replies)
        return answers, Tally(quorum.size, quorum.majority, quorum.size - len(answers))

    def _ask(self, commands: dict[int, bytes]) -> dict[int, Any]:
        requests = {index: Request(command) for index, command in commands.items()}
        for index, request in requests.items():
            self._nodes[index].transport().post(request)
        for request in requests.values():
            request.block()
        return {index: request.replies[0] for index, request in requests.items()}


def _literal(text: bytes) -> bytes:
    return re.sub(rb"[\\*?\[\]]", rb"\\\g<0>", text)


def _text(name: bytes) -> str:
    return name.decode(errors="surrogatepass")
