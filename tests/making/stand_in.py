"""An OpenAI-compatible server whose replies a test chooses."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send(200, {"object": "list", "data": [{"id": "sage"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        self.server.keys.add(self.headers["Authorization"])
        said = self.server.reply(body["messages"][-1]["content"])
        if isinstance(said, int):
            return self.send(said, {"error": {"message": f"Cannot POST {self.path}"}})
        message = said if isinstance(said, dict) else {"content": said}
        choice = {"message": message, "finish_reason": message.get("finish_reason", "stop")}
        return self.send(200, {"choices": [choice]})

    def send(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After", "0.001")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


class _Server(ThreadingHTTPServer):
    @property
    def asked(self):
        return [body["messages"][-1]["content"] for body in self.bodies]


@contextmanager
def standing_in(reply):
    """`reply` gives a request's text, its whole message, or an HTTP status."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.reply, server.bodies, server.keys = reply, [], set()
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
