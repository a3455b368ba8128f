"""A CRM to push to. It gives out its own ids, honours Idempotency-Key, answers 429, and goes down for a while."""

import json
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Crm:
    def __init__(self) -> None:
        self.records: dict[str, dict] = {}
        self.port = self.requests = self.throttled = self.outages = 0
        self._ids: dict[str, str] = {}
        self._lock = threading.Lock()
        self._start()

    def _start(self) -> None:
        self._server = Server(("127.0.0.1", self.port), Handler)
        self._server.crm, self.port = self, self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def stop(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def _go_down(self) -> None:
        self.stop()
        time.sleep(1)
        self.outages += 1
        self._start()

    def create(self, path: str, key: str, fields: dict) -> tuple[int, dict]:
        with self._lock:
            self.requests += 1
            if self.requests == 150:
                threading.Thread(target=self._go_down).start()
            if self.requests % 100 == 0:
                self.throttled += 1
                return 429, {}
            if "parent" in fields and fields["parent"] not in self.records:
                return 422, {}
            id_ = self._ids.setdefault(key, uuid.uuid4().hex)
            self.records[id_] = {"kind": path.strip("/"), **fields}
            return 200, {"id": id_}


class Server(ThreadingHTTPServer):
    request_queue_size = 128
    crm: Crm

    def handle_error(self, request: object, address: object) -> None:
        """A client that was killed is no fault of ours."""


class Handler(BaseHTTPRequestHandler):
    server: Server

    def do_POST(self) -> None:
        fields = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status, answer = self.server.crm.create(self.path, self.headers["Idempotency-Key"], fields)
        self.send_response(status)
        self.send_header("Content-Length", str(len(body := json.dumps(answer).encode())))
        self.send_header("Retry-After", "0.2")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments: object) -> None:
        pass
