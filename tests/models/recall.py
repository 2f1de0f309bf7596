"""Measures how often selection finds the right tool among its five, with all-MiniLM-L6-v2 behind an embeddings API.

The tools and the messages are model-labelled, and were written before any ranking. Only the `dev` messages were used in
tuning. Each `search` is what a model that saw the message, and none of the tools, would give to search_tools.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MODEL = "Xenova/all-MiniLM-L6-v2"
# Below these, a change has made it worse.
LEAST_IN_HYBRID = {"message": 0.65, "search": 0.9}


def rows(name):
    return [json.loads(line) for line in Path(__file__).with_name(name).read_text().splitlines()]


class Embeddings(BaseHTTPRequestHandler):
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    session = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))

    def embed(self, text):
        tokens = self.tokenizer.encode(text)
        ids = numpy.array([tokens.ids[: sum(tokens.attention_mask)]], dtype=numpy.int64)
        inputs = {"input_ids": ids, "attention_mask": numpy.ones_like(ids), "token_type_ids": numpy.zeros_like(ids)}
        return self.session.run(None, inputs)[0][0].mean(axis=0).tolist()

    def do_POST(self):
        texts = json.loads(self.rfile.read(int(self.headers["content-length"])))["input"]
        data = [{"index": index, "embedding": self.embed(text)} for index, text in enumerate(texts)]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"data": data}).encode())

    def log_message(self, *_):
        pass


def configuration(port):
    lines = []
    for mode in ("keyword", "vector", "hybrid"):
        lines += [f"[profile.{mode}]", "sandbox = false", "tools = ['*']", f"selection.mode = '{mode}'"]
        lines += [f"embeddings = {{ base_url = 'http://127.0.0.1:{port}/v1', name = 'minilm' }}"]
    for tool in rows("tools.jsonl"):
        lines += [f"[tool.{tool['name']}]", "type = 'http'", "url = 'https://example.com'"]
        lines += [f"description = {json.dumps(tool['description'])}"]
        for name, about in tool["parameters"].items():
            lines += [f"input.properties.{name} = {{ type = 'string', description = {json.dumps(about)} }}"]
    return "\n".join(lines)


def main(sandboxctl):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Embeddings)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with tempfile.TemporaryDirectory() as home:
        Path(home, "config.toml").write_text(configuration(server.server_port))

        def ctl(*words):
            return subprocess.check_output([sandboxctl, *words], env=os.environ | {"SANDBOXCTL_HOME": home}, text=True)

        print(
            "| Recall at 5 | Messages, dev | Messages, test | Searches, dev | Searches, test |\n|---|---|---|---|---|"
        )
        for mode in ("keyword", "vector", "hybrid"):
            ctl("create", "--profile", mode, "--name", mode)
            found = {(kind, split): [] for kind in ("message", "search") for split in ("dev", "test")}
            for query in rows("queries.jsonl"):
                listed = json.loads(ctl("tools", "--json", mode, f"--message={query['query']}"))
                found["message", query["split"]].append(query["tool"] in [tool["name"] for tool in listed])
            for query in rows("queries.jsonl"):
                listed = json.loads(ctl("call", mode, "search_tools", f"query={query['search']}", "limit=5"))["tools"]
                found["search", query["split"]].append(query["tool"] in [tool["name"] for tool in listed])
            print(f"| {mode} |", *(f"{numpy.mean(hits):.2f} |" for hits in found.values()))
        ctl("stop")
    assert all(numpy.mean(found[kind, "test"]) >= least for kind, least in LEAST_IN_HYBRID.items())


main(sys.argv[1])
