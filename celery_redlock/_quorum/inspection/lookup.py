"""Looking at the nodes, a small page at a time, and telling a holder to stop."""

import dataclasses
import fnmatch
import re
import weakref
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Literal

from ..._node.script import pack
from ..._node.settings import Settings
from ..claims import DELEGATED, EXPIRING, PUBLISHING, QUEUED, split_call
from ..line import HEAD_START
from ..rules import name_of
from ..votes import Quorum, ask_each, script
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
_REVOKE = script("records", "rates", "turns", "revoke")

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

    @staticmethod
    def of(quorum: Quorum) -> Lookup:
        """Return the one that all users of these nodes share."""
        return _all.get(quorum) or _all.setdefault(quorum, Lookup(quorum.settings))

    def __init__(self, settings: Settings) -> None:
        self._quorum = quorum = Quorum(settings)
        # Links of its own, so that no lock's command queues behind a page; and a transport for
        # each node, because each has its own cursor.
        self._nodes = [
            Quorum(dataclasses.replace(quorum.settings, nodes=(address,)))
            for address in quorum.settings.nodes
        ]

    def close(self) -> None:
        """Close its links."""
        for node in self._nodes:
            node.close()

    def find_keys(self, pattern: Pattern) -> dict[str, set[str]]:
        """List the `Rule.key`s that have a record on any node, by name. Some may be dead."""
        root, found = self._quorum.root, defaultdict(set)
        for page in self._scan((b"HSCAN", self._quorum.state_key), root, pattern):
            for key in (_text(field[len(root) :]) for field in page[::2]):
                if (name := name_of(key)) and not key.startswith("step:") and pattern.matches(name):
                    found[name].add(key)
        return found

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

    def keys(self, wanted: Mapping[str, Collection[str]]) -> Iterator[KeyState]:
        """Read the user's keys in order of name, free ones too, each with these `Rule.key`s."""
        names, root = sorted(wanted), self._quorum.root
        for start in range(0, len(names), BATCH):
            batch = {name: {f"lock:{name}", *wanted[name]} for name in names[start : start + BATCH]}
            keys = [key for each in batch.values() for key in each]
            records, tally = self._look([root + key.encode(errors="surrogatepass") for key in keys])
            by_key = dict(zip(keys, records, strict=True))
            for name, each in batch.items():
                yield key_state(name, {key: by_key[key] for key in sorted(each)}, tally)

    def runs(self, call: str) -> tuple[HolderState, ...]:
        """List the runs that equal calls collapse into."""
        records, tally = self._look([self._quorum.key("run", call)])
        return standing(holders(records[0], tally))

    def workflows(self, key: str, waited: float) -> tuple[dict[str, int], int]:
        """By id, give the limit of each workflow that holds a `Rule.key` on a majority.

        Also give that of the first in its line if it has `waited` so long, or else 0.
        """
        (record,), tally = self._look([self._quorum.root + key.encode(errors="surrogatepass")])
        rows = Counter((seen.kind, seen.owner, seen.limit) for seen in record)
        agreed = [s for s in record if rows[s.kind, s.owner, s.limit] >= tally.majority]
        line = [(s.age, s.limit) for s in agreed if s.kind == b"w" and s.age >= waited]
        held = {s.owner[:24].decode(): s.limit for s in agreed if s.kind == b"k"}
        return held, max(line)[1] if line else 0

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
            for index, kind, deadline, since, limit, owner, slot in rows:
                began = int(since) // 1000 if kind in WAITING else int(since)  # a waiter's is µs
                age = max(now - (began or now), 0) / 1000  # before 0.2.2, a head start was a 0
                age = max(age - HEAD_START, 0) if age > HEAD_START / 2 else age
                left = (int(deadline) - now) / 1000
                used = _use_of_rate(owner, slot, limit, now) if kind == b"l" else (0, 0.0)
                records[index].append(Sighting(kind, owner, age, left, limit, *used))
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
        replies = ask_each((self._nodes[index], command) for index, command in commands.items())
        return dict(zip(commands, replies, strict=True))


_all: weakref.WeakKeyDictionary[Quorum, Lookup] = weakref.WeakKeyDictionary()


def _literal(text: bytes) -> bytes:
    return re.sub(rb"[\\*?\[\]]", rb"\\\g<0>", text)


def _use_of_rate(owner: bytes, last: int, limit: int, now: int) -> tuple[int, float]:
    """Read a log: how many starts are in the window, and in how many seconds there is room."""
    items = [
        (int(a), int(b) / 1e6 - now / 1e3)
        for a, b in re.findall(rb"(\d{12})(\d{16})", owner.split()[0])
    ]
    live = [(first, left) for first, left in items if left > 0]
    opens_in = max((left for first, left in live if first <= last + 1 - limit), default=0.0)
    return (last + 1 - live[0][0] if live else 0), opens_in


def _text(name: bytes) -> str:
    return name.decode(errors="surrogatepass")
