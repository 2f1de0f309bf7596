"""The agent loop, through the client."""

import http.server
import json
import threading

import pytest
import sandboxctl


class Model(http.server.BaseHTTPRequestHandler):
    """Runs one command, and answers with its output."""

    def do_POST(self):
        last = json.loads(self.rfile.read(int(self.headers["content-length"])))["messages"][-1]
        call = {"id": "a", "function": {"name": "bash", "arguments": json.dumps({"command": last["content"]})}}
        message = {"content": last["content"]} if last["role"] == "tool" else {"tool_calls": [call]}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": message}]}).encode())


def test_a_task_gives_its_events_its_approvals_and_its_end(home):
    server, events = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Model), []
    threading.Thread(target=server.serve_forever, daemon=True).start()
    model = f"{{ base_url = 'http://127.0.0.1:{server.server_port}', name = 'a' }}"
    (home / "config.toml").write_text(f"profile.default.model = {model}")
    client = sandboxctl.connect()
    with client.create() as box:
        end = box.agent("env echo héllo", on_event=events.append, on_approval=lambda asked: asked.tool == "bash")
        assert (end.reason, end.answer, end.iterations, end.HasField("input_tokens")) == ("answer", "héllo", 2, False)
        assert [event.WhichOneof("event") for event in events] == ["step", "asking", "step"]
        assert client.result(events[-1].step.result.call_id).text == "héllo\n"
        assert "not that" in box.agent("date", on_approval=lambda _: "not that").answer
    server.shutdown()


class SilentModel(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": ""}, "finish_reason": "stop"}]}).encode())


def test_a_model_whose_replies_stay_empty_raises(home):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), SilentModel)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    model = f"{{ base_url = 'http://127.0.0.1:{server.server_port}', name = 'a' }}"
    (home / "config.toml").write_text(f"profile.default = {{ sandbox = false, model = {model} }}")
    with sandboxctl.connect().create() as box, pytest.raises(sandboxctl.errors.Unavailable, match="an empty reply"):
        box.agent("Go")
    server.shutdown()
