"""Takes the requests of remote publishers."""

import hashlib
import re

from starlette.requests import Request
from starlette.responses import Response

from restante.runtime.publishing import wire
from restante.runtime.publishing.calls import Registration
from restante.runtime.publishing.publisher import Publisher
from restante.runtime.publishing.spool import Spool
from restante.topology.errors import InvalidMessage, MessageTooLarge, StoreFull, WouldOvertake
from restante.web.replies import Refusal, answer


def accept_calls(out: Publisher, topology: str, outlines: wire.Outlines, request: Request, body: bytes) -> Response:
    """All of the request is published, or none. A repeat gets the first answer."""
    if request.headers.get("Content-Type") != wire.MEDIA_TYPE:
        raise Refusal(415, "This path is for Restante's own Publisher; post to /sources/SOURCE/CLASS.")
    if not re.fullmatch("[0-9a-f]{32}", key := request.headers.get("Idempotency-Key", "")):
        raise Refusal(400, "Idempotency-Key needs 32 hexadecimal digits.")
    registrations: list[Registration] = []
    try:
        with Spool(out.scratch_folder) as spool:
            for call in wire.Reader(topology, out.drafter, outlines, body).calls(out.call_for_keys):
                spool.add(list(call.drafts))
                registrations += call.registrations
            named = bytes.fromhex(key), hashlib.sha256(body).digest()
            duplicates, cancelled = out.accept_all(spool, named, registrations)
    except InvalidMessage as error:
        raise Refusal(413 if isinstance(error, MessageTooLarge) else 422, str(error), item=error.position) from None
    except StoreFull as error:
        raise Refusal(429, str(error), is_full=not isinstance(error, WouldOvertake)) from None
    return answer(wire.Answer(spool.count - len(duplicates), duplicates, cancelled))
