"""What a link knows of the other nodes: which are up, what they hold for it, and what to report. It does no I/O."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from restante.runtime.stages.link.protocol import HEARTBEAT_SECONDS, SILENT_SECONDS
from restante.runtime.store.node import Peer, PeerBacklog

_STARVED_SECONDS = 20.0
_REFUSAL_SECONDS = 40.0  # longer than the longest pause between resends, so a lasting refusal stays in `status`
_NEVER_HEARD = Peer(0.0, {})


class _Refusal(NamedTuple):
    at: float
    text: str


class _Silence(NamedTuple):
    """A node that messages wait for, and what `status` says about it."""

    peer: str = ""
    text: str = ""


class Peers:
    def __init__(self, now: float) -> None:
        self._heard: dict[str, Peer] = {}
        self._up_since: dict[str, float] = {}
        self._refusals: dict[str, _Refusal] = {}
        self._silence = _Silence()
        self._connected_at = now  # since when this node has had the bus
        self._traffic_at = now  # when frames or a confirmation last came, or none were to be expected
        self._drain, self._drain_seen_at = 0, 0.0

    def forget_times(self, now: float) -> None:
        """For when the clock was set back: a timeout that began in what is now the future would run too long."""
        self.note_disconnected(now)
        self._heard, self._refusals = {}, {}
        self._drain, self._drain_seen_at = 0, 0.0

    def note_disconnected(self, now: float) -> None:
        """Time without the bus does not count against any other node."""
        self._connected_at = self._traffic_at = now

    def note_traffic(self, now: float) -> None:
        self._traffic_at = now

    def note_heartbeat(self, peer: str, backlog: PeerBacklog, now: float) -> bool:
        """Returns whether the node had been away."""
        if was_away := not self._is_up(peer, now):
            self._up_since[peer] = self._traffic_at = now
        self._heard[peer] = Peer(now, backlog)
        return was_away

    def _is_up(self, peer: str, now: float) -> bool:
        return peer in self._heard and now - self._heard[peer].heard_at < SILENT_SECONDS

    def reachable_since(self, peer: str, now: float) -> float | None:
        """Since when both the node and the bus have been up, or None if the node is away."""
        return max(self._up_since[peer], self._connected_at) if self._is_up(peer, now) else None

    def check_starved(self, owed: Collection[str], now: float) -> bool:
        """Whether heartbeats have long come without the frames or confirmations that should come with them.

        Heartbeats bypass this node's stream in the broker, so that stream is then suspect. A yes restarts the wait.
        `owed` are the nodes that this one has messages for.
        """
        is_expecting = any(
            self._is_up(peer, now) and (peer in owed or heard.backlog) for peer, heard in self._heard.items()
        )
        is_starved = is_expecting and now > self._traffic_at + _STARVED_SECONDS
        if is_starved or not is_expecting:
            self._traffic_at = now
        return is_starved

    def note_refusal(self, peer: str, error: Exception, now: float) -> None:
        self._refusals[peer] = _Refusal(now, f"What node {peer!r} sends is left with it. {error}")

    def end_refusal(self, peer: str) -> None:
        self._refusals.pop(peer, None)

    def end_silence(self, peer: str) -> bool:
        """Returns whether this is the node that was reported as silent."""
        if was_silent := self._silence.peer == peer:
            self._silence = _Silence()
        return was_silent

    def update_problem(self, owed: Sequence[str], ignoring: Sequence[str], now: float) -> None:
        """`owed` are the nodes that this one has messages for, and `ignoring` are those that confirm none of them."""
        self._refusals = {peer: each for peer, each in self._refusals.items() if now < each.at + _REFUSAL_SECONDS}
        away = [peer for peer in owed if not self._is_up(peer, now) and now > self._connected_at + SILENT_SECONDS]
        if away:
            self._silence = _Silence(away[0], f"Node {away[0]!r} is not heard on the bus, so its messages wait here.")
        elif ignoring:
            text = f"Node {ignoring[0]!r} takes nothing, so its messages wait here. See `restante status` there."
            self._silence = _Silence(ignoring[0], text)
        else:
            self._silence = _Silence()

    @property
    def problem(self) -> str:
        """What `status` is to show, or nothing."""
        return next((refusal.text for refusal in self._refusals.values()), self._silence.text)

    def changes(self, stored: Mapping[str, Peer]) -> dict[str, Peer]:
        """The records that are worth storing again. A slightly later time is not, so an idle link seldom writes."""
        return {
            peer: heard
            for peer, heard in self._heard.items()
            if peer not in stored
            or heard.backlog != stored[peer].backlog
            or abs(heard.heard_at - stored[peer].heard_at) > SILENT_SECONDS
        }

    def are_drained(self, peers: Iterable[str], drain: int, now: float) -> bool:
        """Whether no node that is up has more for this one. Each gets time for a heartbeat after the drain began."""
        if self._drain != drain:
            self._drain, self._drain_seen_at = drain, now
        since = max(self._drain_seen_at, self._connected_at)
        for peer in peers:
            heard = self._heard.get(peer, _NEVER_HEARD)
            may_yet_answer = heard.heard_at <= since and now < since + 2.5 * HEARTBEAT_SECONDS
            if may_yet_answer or (heard.backlog and self._is_up(peer, now)):
                return False
        return True
