"""What the commands print for people. `size` is the number of nodes.

Keys, names and errors are other people's text, so all of it goes through `_text`.
"""

from collections.abc import Iterable, Sequence
from itertools import compress, pairwise
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from ..inspect import (
    ClaimState,
    Fault,
    Finding,
    HolderState,
    KeyState,
    NodeHealth,
    PauseState,
    PlaceState,
    WaiterState,
)

_CLAIMS_PROPOSED = 20
_WIDE = 120  # columns that leave room for task ids
#: The lines that `top` needs besides its rows.
TOP_FRAME = 13
_UNITS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
_COLOURS = {"running": "green", "stopping": "red", "error": "red", "warning": "yellow"}


def visible(value: object) -> str:
    """Spell out the characters that a terminal would obey or hide."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def listing(
    keys: Sequence[KeyState], claims: Sequence[ClaimState], more: bool, size: int, width: int
) -> RenderableType:
    """Render `list` for a screen of this width."""
    rules = [(key.key, _use(key), key.pause and _paused(key.pause)) for key in keys]
    return _page(
        _keys(keys, size, brief=width < _WIDE) or _text("No matching key is in use."),
        _table(
            "Limits, rates and pauses", ["Key", "Use", "Paused"], [r for r in rules if any(r[1:])]
        ),
        _claims(claims, size),
        more and _text("There are more. Narrow the pattern, or raise --limit.", "yellow"),
    )


def one_key(key: KeyState, claims: Sequence[ClaimState], size: int) -> RenderableType:
    """Render `show`."""
    waiting = f"{key.in_line}, the oldest for {_duration(key.longest_wait)}"
    return _page(
        _facts(
            {
                "Key": _text(key.key, "bold"),
                "Status": "held" if key.held else "paused" if key.pause else "free",
                "Waiters": waiting if key.in_line else "none in line",
                "Cooldown": f"{_duration(key.cooldown_left)} left" if key.cooldown_left else None,
                "Use": _use(key),
                "Paused": key.pause and _paused(key.pause),
                "First": key.first and _first(key.first),
            }
        ),
        *(_holder(holder, size) for holder in key.holders),
        _claims(claims, size),
    )


def waiter(waiter: WaiterState, key: KeyState, size: int) -> RenderableType:
    """Render `show` for a task id."""
    facts = {
        "Task": waiter.task,
        "Task id": _text(waiter.task_id, "bold"),
        "Queue": waiter.queue,
        "Waits for": waiter.key,
        "Waited": _duration(waiter.waited),
        "Ahead of it": str(waiter.ahead),
    }
    return _page(_facts(facts), one_key(key, (), size))


def purging(count: int, pattern: str) -> RenderableType:
    """Render what `purge` asks about."""
    return _text(f"Calls that wait for {pattern}: {count}. They will end as revoked.", "yellow")


def skipping(key: KeyState, size: int) -> RenderableType:
    """Render what `skip` asks about."""
    warning = "Later calls will go past the first. If that still comes, it runs out of order."
    return _page(one_key(key, (), size), _text(warning, "yellow"))


def skipped(skipped: PlaceState | None, **_: int) -> RenderableType:
    """Render what `skip` has done."""
    return _text(
        f"Skipped {skipped.task}[{skipped.task_id}]." if skipped else "Nothing was skipped."
    )


def counted(size: int, **counts: int) -> RenderableType:  # noqa: ARG001
    """Render how many calls a command has dealt with."""
    return _text(" ".join(f"Calls {done}: {count}." for done, count in counts.items()))


def top(
    held: int,
    contended: Sequence[KeyState],
    longest: Sequence[KeyState],
    nodes: Sequence[NodeHealth],
    outage: str | None,
    size: int,
) -> RenderableType:
    """Render `top`."""
    voting = sum(node.voting for node in nodes)
    summary = f"Keys held: {held}. Nodes voting: {voting} of {size}."
    waits = [
        (k.key, f"{k.in_line}", _duration(k.longest_wait), k.holders[0].task if k.held else None)
        for k in contended
    ]
    holds = [
        (k.key, _duration(h.held_for), h.task, h.worker, h.pid)
        for k in longest
        for h in k.holders[:1]
    ]
    return _page(
        _text(outage, "bold red") if outage else _text(summary, "bold"),
        _nodes(nodes),
        _table("Most contended", ["Key", "In line", "Longest wait", "Held by"], waits),
        _table("Longest holders", ["Key", "Held", "Task", "Worker", "Pid"], holds),
    )


def proposal(key: KeyState | None, claims: Sequence[ClaimState], size: int) -> RenderableType:
    """Render what `release` asks about."""
    stopping = (
        "These holders will be told that they have lost the lock: a task is interrupted and "
        "fails. The key opens when they have stopped or their leases have run out. A holder that "
        "ignores a loss, as with lock_lost='continue', may then run beside the next one."
    )
    clearing = (
        f"Claims to clear: {len(claims)}. A call that is still in the broker may then be queued "
        "a second time."
    )
    return _page(
        key is not None and one_key(key, (), size),
        key is not None and _text(stopping, "yellow"),
        _claims(claims[:_CLAIMS_PROPOSED], size),
        bool(claims) and _text(clearing, "yellow"),
    )


def released(
    told: Sequence[HolderState], cleared: Sequence[ClaimState], opens_within: float | None, **_: int
) -> RenderableType:
    """Render what `release` has done."""
    lines = [f"Told {_who(h)} on {h.worker} (pid {h.pid}) to stop." for h in told]
    if opens_within:
        lines.append(f"The key opens when it has stopped, in {_duration(opens_within)} at most.")
    elif told:
        lines.append("The key has opened.")
    if cleared:
        lines.append(f"Claims cleared: {len(cleared)}.")
    return Group(*map(_text, lines or ["Nothing was released."]))


def doctor(
    quorum: bool,
    nodes: Sequence[NodeHealth],
    faults: Sequence[Fault],
    tasks: dict[str, dict[str, Any]],
    findings: Sequence[Finding],
    size: int,
) -> RenderableType:
    """Render `doctor`."""
    options = [
        (name, ", ".join(f"{option}={value!r}" for option, value in given.items()) or "defaults")
        for name, given in tasks.items()
    ]
    survival = [(f.fault, _verdict(f.survived, "yes", "no"), f.outcome) for f in faults]
    votes = f"{sum(node.voting for node in nodes)} of {size} nodes vote."
    return _page(
        _nodes(nodes),
        _table("Faults", ["Fault", "Survived", "What happens"], survival),
        _table("Locked tasks", ["Task", "Options"], options),
        *(
            _facts(
                {
                    f.level.title(): _text(f"{f.subject}: {f.problem}", _COLOURS[f.level]),
                    "Fix": f.fix,
                }
            )
            for f in findings
        ),
        _verdict(quorum, f"Quorum: {votes}", f"No quorum: {votes}"),
    )


def _keys(keys: Iterable[KeyState], size: int, *, brief: bool) -> Table | None:
    rows: list[tuple[object, ...]] = []
    for key in keys:
        line = key.in_line or None
        rows += [
            (
                *(key.key, _state(h), h.task, h.task_id),
                *(h.worker, h.pid, _duration(h.held_for), _left(h)),
                *(f"{h.nodes}/{size}", line),
            )
            for h in key.holders
        ]
        if not key.holders:
            left = _duration(key.cooldown_left) if key.cooldown_left else None
            state = "cooling" if left else "free"
            rows.append((key.key, "paused" if key.pause else state, *[None] * 5, left, None, line))
    columns = [
        "Key",
        "State",
        "Task",
        "Task id",
        "Worker",
        "Pid",
        "Held",
        "Left",
        "Nodes",
        "In line",
    ]
    if brief:
        kept = [column not in ("Task id", "Pid") for column in columns]
        columns, rows = list(compress(columns, kept)), [tuple(compress(r, kept)) for r in rows]
    return _table("Keys", columns, rows)


def _left(holder: HolderState) -> str | None:
    return None if holder.state == "between steps" else _duration(holder.lease_left)


def _use(key: KeyState) -> str | None:
    """Say how much of its limit and its rates is used."""
    limits = [holder.limit for holder in key.holders if holder.state != "minority"]
    parts = [f"{r.used} of {r.count} starts in {_duration(r.period)}" for r in key.rates]
    if None in limits:
        parts.append(f"readers: {len(limits)}")
    elif (least := min(filter(None, limits), default=1)) > 1:
        parts.append(f"{len(limits)} of {least} holders")
    return ", ".join(parts) or None


def _paused(pause: PauseState) -> str:
    left = "until resumed" if pause.left is None else f"{_duration(pause.left)} left"
    return f"by {pause.by}, {_duration(pause.paused_for)} ago, {left}"


def _first(call: PlaceState) -> str:
    return f"{call.task}[{call.task_id}] of queue {call.queue}: {call.state}"


def _holder(holder: HolderState, size: int) -> Table:
    return _facts(
        {
            "Holder": _state(holder),
            "Task": holder.task,
            "Task id": holder.task_id,
            "Worker": holder.worker,
            "Pid": holder.pid,
            "Held for": _duration(holder.held_for),
            "Lease left": _left(holder),
            "Limit": {None: "none: it is a reader", 1: None}.get(holder.limit, holder.limit),
            "Nodes": f"{holder.nodes} of {size} agree",
        }
    )


def _claims(claims: Iterable[ClaimState], size: int) -> Table | None:
    rows = [
        (c.task, c.unique_key, c.task_id, c.state, _duration(c.expires_in), f"{c.nodes}/{size}")
        for c in claims
    ]
    return _table("Claims", ["Task", "Unique key", "Task id", "State", "Left", "Nodes"], rows)


def _nodes(nodes: Iterable[NodeHealth]) -> Table | None:
    rows = [
        (
            n.address,
            _text("guarded", "yellow")
            if n.voting and n.guarded_for
            else _verdict(n.voting, "voting", "unfit" if n.reachable else "down"),
            None if n.latency is None else f"{n.latency * 1000:.1f}ms",
            *(n.version, n.role, None if n.uptime is None else _duration(n.uptime)),
            n.eviction_policy,
            ", ".join(n.refused) or None,
        )
        for n in nodes
    ]
    columns = ["Node", "State", "Ping", "Redis", "Role", "Up", "Eviction", "Refuses"]
    return _table("Nodes", columns, rows)


def _table(title: str, headers: list[str], rows: Sequence[Sequence[object]]) -> Table | None:
    if not rows:
        return None
    table = Table(
        *(Column(header, overflow="fold") for header in headers),  # a key is never cut short
        title=title,
        title_justify="left",
        title_style="bold",
        box=box.SIMPLE_HEAD,
        show_edge=False,
        padding=(0, 1, 0, 0),
    )
    for row in rows:
        table.add_row(*map(_text, row))
    return table


def _facts(facts: dict[str, object]) -> Table:
    grid = Table.grid(Column(style="dim", min_width=10), Column(overflow="fold"), padding=(0, 2))
    for name, value in facts.items():
        if value is not None:
            grid.add_row(_text(name), _text(value))
    return grid


def _page(*parts: RenderableType | bool | None) -> RenderableType:
    shown = [part for part in parts if part is not None and not isinstance(part, bool)]
    return Group(*[piece for part in shown for piece in (part, Text())][:-1])


def _text(value: object, style: str = "") -> Text:
    if isinstance(value, Text):
        return value
    return Text("-" if value is None else visible(value), style)


def _verdict(good: bool, yes: str, no: str) -> Text:
    return _text(yes, "green") if good else _text(no, "red")


def _state(holder: HolderState) -> Text:
    return _text(holder.state, _COLOURS.get(holder.state, ""))


def _who(holder: HolderState) -> str:
    return f"{holder.task}[{holder.task_id or 'direct call'}]" if holder.task else "Redlock"


def _duration(seconds: float) -> str:
    for (unit, length), (smaller, part) in pairwise(_UNITS.items()):
        if seconds >= length:
            return f"{seconds // length:.0f}{unit}{seconds % length // part:02.0f}{smaller}"
    return f"{seconds:.1f}s"
