"""Measures how often selection finds the right tool among its five, with all-MiniLM-L6-v2 behind an embeddings API.

The tools and the queries are model-labelled, and were written before any ranking. Only the `dev` ones were used in tuning.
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
LEAST_IN_HYBRID = 0.85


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


def main(sandboxctl, splits):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Embeddings)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with tempfile.TemporaryDirectory() as home:
        Path(home, "config.toml").write_text(configuration(server.server_port))

        def ctl(*words):
            return subprocess.check_output([sandboxctl, *words], env=os.environ | {"SANDBOXCTL_HOME": home}, text=True)

        print(f"| Recall at 5 | {' | '.join(splits)} |\n|---|{'---|' * len(splits)}")
        for mode in ("keyword", "vector", "hybrid"):
            ctl("create", "--profile", mode, "--name", mode)
            found = {split: [] for split in splits}
            for query in (query for query in rows("queries.jsonl") if query["split"] in splits):
                listed = json.loads(ctl("tools", "--json", mode, f"--message={query['query']}"))
                found[query["split"]].append(query["tool"] in [tool["name"] for tool in listed])
            print(f"| {mode} |", *(f"{numpy.mean(hits):.3f} ({sum(hits)} of {len(hits)}) |" for hits in found.values()))
        ctl("stop")
    assert numpy.mean(found[splits[-1]]) >= LEAST_IN_HYBRID


main(sys.argv[1], sys.argv[2:] or ["dev", "test"])
