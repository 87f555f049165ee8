"""Finding the server that is a node's primary at this moment.

A primary counts only while a majority of its witnesses names it: the sentinels, or the
cluster's masters. Two majorities share a witness, so from the moment one client can use the
new primary, no client can prove the old one.
"""

from collections import Counter
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.crc import key_slot
from redis.retry import Retry

from .address import Address, Endpoint
from .settings import Settings


class Locator:
    """Asks a node's witnesses. Used by one thread at a time."""

    def __init__(self, address: Address, settings: Settings) -> None:
        self._address = address
        self._slot = key_slot(settings.state_key)
        self._timeout = settings.timeout / 2
        self._witnesses = list(address.endpoints)
        self._clients: dict[Endpoint, redis.Redis] = {}

    def locate(self) -> Endpoint:
        """Return the primary's host and port, or raise one of redis-py's errors."""
        if not self._address.elected:
            return self._address.endpoints[0]
        if self._address.kind == "sentinel":
            return self._elect(self._witnesses)
        _, masters = self._ask_cluster_seeds()
        self._witnesses += [master for master in masters if master not in self._witnesses]
        return self._elect([witness for witness in self._witnesses if witness in masters])

    def close(self) -> None:
        """Close the connections to the witnesses. The next question opens them again."""
        while self._clients:
            self._clients.popitem()[1].close()

    def _elect(self, voters: list[Endpoint]) -> Endpoint:
        votes: Counter[Endpoint] = Counter()
        trouble: Exception | str = "they disagree"
        for witness in list(voters):
            try:
                primary, _ = self._ask(witness)
            except (redis.RedisError, OSError) as error:
                trouble = error
                continue
            votes[primary] += 1
            if votes[primary] > len(voters) // 2:
                return primary
        if not votes and isinstance(trouble, Exception):
            raise trouble
        raise redis.ConnectionError(f"no majority of {len(voters)} names a primary: {trouble}")

    def _ask_cluster_seeds(self) -> tuple[Endpoint, set[Endpoint]]:
        *others, last = self._witnesses
        for witness in others:
            try:
                return self._ask(witness)
            except redis.RedisError, OSError:
                continue
        return self._ask(last)

    def _ask(self, witness: Endpoint) -> tuple[Endpoint, set[Endpoint]]:
        """Return the primary that `witness` names and, in a cluster, every master it knows."""
        # A witness that fails stays at the back, so a hung one delays only the first election.
        place = self._witnesses.index(witness)
        self._witnesses.append(self._witnesses.pop(place))
        if self._address.kind == "sentinel":
            named = self._call(
                witness, "SENTINEL", "get-master-addr-by-name", self._address.service
            )
            if not named:
                raise UnknownService(f"no Sentinel service is named {self._address.service!r}")
            primary, masters = (named[0].decode(), int(named[1])), set()
        else:
            ranges = {
                range(first, last + 1): ((master[0] or b"").decode() or witness[0], master[1])
                for first, last, master, *_ in self._call(witness, "CLUSTER", "SLOTS")
            }
            owners = [master for slots, master in ranges.items() if self._slot in slots]
            if not owners:
                raise redis.ConnectionError(f"no master serves slot {self._slot}")
            primary, masters = owners[0], set(ranges.values())
        self._witnesses.insert(place, self._witnesses.pop())
        return primary, masters

    def _call(self, witness: Endpoint, *command: str) -> Any:
        if witness not in self._clients:
            address = self._address
            options = {"ssl": address.tls, **address.options}
            if address.kind == "sentinel":
                # Sentinels have users of their own, and share only the TLS options.
                shared = {name: value for name, value in options.items() if name.startswith("ssl")}
                options = shared | address.sentinel_options
            options.update(
                socket_timeout=self._timeout,
                socket_connect_timeout=self._timeout,
                retry=Retry(NoBackoff(), 0),
                protocol=2,
                decode_responses=False,
            )
            self._clients[witness] = redis.Redis(*witness, **options)
        return self._clients[witness].execute_command(*command)


class UnknownService(redis.RedisError):
    """The sentinels answer, and monitor no such service."""
