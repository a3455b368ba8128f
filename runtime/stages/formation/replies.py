"""The frames with which a source answers a receiver's request for parents."""

from collections.abc import Mapping
from zlib import crc32

from restante.runtime.faults.text import error_line
from restante.runtime.messages.codec import Codec
from restante.runtime.messages.drafts import Draft
from restante.runtime.messages.frames import FILTERED, MAX_MESSAGES, Frame, Key, Reply
from restante.runtime.ports.source import States
from restante.topology.app import Route
from restante.topology.classes import Deletion

_LONGEST_REASON = 240  # characters, so that a full frame of them is not too large


def refusals(codec: Codec, route: Route, states: States) -> list[Draft]:
    """For the keys that have no message. An object that does not exist is said not to, and no delete is sent."""
    absent = {key: b"" for key, state in states.items() if type(state) is Deletion}
    failed = {key: _reason(route, state) for key, state in states.items() if isinstance(state, BaseException)}
    receiver = route.receiver.name
    return [*_drafts(codec, receiver, Reply.ABSENT, absent), *_drafts(codec, receiver, Reply.FAILED, failed)]


def _reason(route: Route, error: BaseException) -> bytes:
    """An error's text may quote an object, which a filter may be keeping from another node."""
    is_private = route.where and route.source.node != route.receiver.node
    text = f"{type(error).__name__}; see the log of node {route.source.node!r}" if is_private else error_line(error)
    return text[:_LONGEST_REASON].encode(errors="replace")


def _drafts(codec: Codec, receiver: str, reply: Reply, payloads: Mapping[Key, bytes]) -> list[Draft]:
    label, keys, drafts = codec.label._replace(only=receiver, reply=reply), list(payloads), []
    for start in range(0, len(keys), MAX_MESSAGES):
        texts = [payloads[key] for key in keys[start : start + MAX_MESSAGES]]
        ops, checks = bytes([FILTERED]) * len(texts), list(map(crc32, texts))
        drafts.append(
            Draft(Frame(label, ops, keys[start : start + len(texts)], [], texts, checks), range(len(ops)), None)
        )
    return drafts
