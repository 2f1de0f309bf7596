"""A stand-in for the streaming Responses API, which is how Codex reaches its model."""

import http.server
import json
import threading
from contextlib import contextmanager


def assistant_message(text):
    return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}


def script_call(script):
    return {"type": "custom_tool_call", "call_id": "task", "name": "exec", "input": script}


def tool_outputs(request_body):
    return [item["output"] for item in json.loads(request_body)["input"] if item["type"] == "custom_tool_call_output"]


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"])).decode()
        if self.path != "/v1/responses":
            self.send_error(404)
            return
        if self.headers.get_all("authorization") != [f"Bearer {self.server.key}"]:
            self.send_error(401)
            return
        self.server.request_bodies.append(body)

        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        response = {"id": f"response-{len(self.server.request_bodies)}"}
        self.send_event("response.created", response=response)
        for item in self.server.reply(body):
            self.send_event("response.output_item.done", item=item)
        self.send_event("response.completed", response=response)

    def send_event(self, kind, **fields):
        self.wfile.write(f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode())


@contextmanager
def responses_api(key, reply):
    """Requires `key`, and answers each request with the items that `reply` returns for its body."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.key = key
        server.reply = reply
        server.request_bodies = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
