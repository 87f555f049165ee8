"""Why a key's calls do not start, how full it is, and what an operator can do."""

import shlex
from collections.abc import Iterator
from typing import Literal, NamedTuple

from .._quorum.inspection.states import standing
from ..inspect import HolderState, KeyState, NodeHealth
from .text import duration, number, period

type Tone = Literal["good", "busy", "warn", "bad", "idle"]


class Reason(NamedTuple):
    """A state, in a word or two and in a sentence."""

    label: str
    tone: Tone
    sentence: str = ""


class Use(NamedTuple):
    """How much of a limit or a rate is taken. Readers have no limit."""

    used: int
    most: int | None
    text: str


class Command(NamedTuple):
    """Something to paste into a shell."""

    verb: str
    effect: str
    line: str


def reasons(key: KeyState) -> list[Reason]:
    """List all that keeps a key's calls back, the weightiest first. There is at least one."""
    if found := list(_reasons(key)):
        return found
    label = "has room" if key.held else "free"
    if key.in_line:
        why = "Its calls wait for a worker with a free slot, or for another of their keys."
        return [Reason(label, "idle", f"The key has room. {why}")]
    return [Reason(label, "good" if key.held else "idle", "Nothing here keeps a call back.")]


def _reasons(key: KeyState) -> Iterator[Reason]:
    if pause := key.pause:
        until = "until resumed" if pause.left is None else f"for {duration(pause.left)} more"
        sentence = f"{pause.by} paused it {duration(pause.paused_for)} ago. Nothing starts {until}."
        yield Reason("paused", "warn", sentence)
    if holders := standing(key.holders):
        yield from _of_holders(holders)
    for rate in key.rates:
        if rate.opens_in > 0:
            spent = f"Its rate of {number(rate.count)} per {period(rate.period)} is used up."
            yield Reason("at its rate", "busy", f"{spent} It opens in {duration(rate.opens_in)}.")
    if key.cooldown_left:
        sentence = f"Its cooldown allows the next start in {duration(key.cooldown_left)}."
        yield Reason("cooling", "busy", sentence)
    if first := key.first:
        sentence = f"Its calls start in order, and the first, {first.task}, is {first.state}."
        yield Reason("in order", "busy", sentence)


def _of_holders(holders: tuple[HolderState, ...]) -> Iterator[Reason]:
    oldest, limit = holders[0], _limit(holders)
    who, since = f"{oldest.task or 'A lock() call'} on {oldest.worker}", duration(oldest.held_for)
    states: set[str] = {holder.state for holder in holders}
    if "stopping" in states:
        yield Reason("stopping", "bad", "A holder has been told to stop, and has not yet let go.")
    if limit is None:
        yield Reason("shared", "good", "Readers hold it. A writer starts when all have ended.")
    elif limit == 1 and "between steps" in states:
        sentence = f"A workflow has held it for {since}, and its next step has not started."
        yield Reason("between steps", "busy", sentence)
    elif limit == 1:
        yield Reason("held", "busy", f"{who} has held it for {since}.")
    elif len(holders) >= limit:
        yield Reason("full", "busy", f"All {limit} slots are taken, the longest for {since}.")


def uses(key: KeyState) -> list[Use]:
    """Measure a key against its limit and its rates."""
    found = [
        Use(r.used, r.count, f"{number(r.used)} of {number(r.count)} per {period(r.period)}")
        for r in key.rates
    ]
    if holders := standing(key.holders):
        count, limit = len(holders), _limit(holders)
        readers = "1 reader" if count == 1 else f"{number(count)} readers"
        found.insert(0, Use(count, limit, readers if limit is None else f"{count} of {limit}"))
    return found


def _limit(holders: tuple[HolderState, ...]) -> int | None:
    return min((holder.limit for holder in holders if holder.limit is not None), default=None)


def holder_state(holder: HolderState) -> Reason:
    """Colour a holder's state."""
    tones: dict[str, Tone] = {"running": "good", "stopping": "bad", "minority": "idle"}
    return Reason(holder.state, tones.get(holder.state, "busy"))


def node_state(node: NodeHealth) -> Reason:
    """Say whether a node can grant a lock."""
    if not node.voting:
        return Reason("unfit" if node.reachable else "down", "bad")
    if node.guarded_for:
        return Reason("guarded", "warn", f"Restart guard: {duration(node.guarded_for)} left")
    return Reason("voting", "good")


def commands(app_name: str, key: KeyState) -> list[Command]:
    """List the commands that apply. A key that cannot be pasted safely gets none."""
    if not key.key.isprintable():
        return []
    offers = {
        "release": key.held and "Stop its holders.",
        "pause": not key.pause and "Start nothing more on it. Add --for to set an end.",
        "resume": key.pause is not None and "Let its calls start again.",
        "skip": key.first is not None and "Let the next ordered call go first.",
        # `purge` takes a pattern, in which a star would also match other keys.
        "purge": bool(key.in_line) and "*" not in key.key and "End its waiting calls, as revoked.",
    }
    operand = ["--", key.key] if key.key.startswith("-") else [key.key]
    return [
        Command(verb, effect, shlex.join(["celery", "-A", app_name, "redlock", verb, *operand]))
        for verb, effect in offers.items()
        if effect
    ]
