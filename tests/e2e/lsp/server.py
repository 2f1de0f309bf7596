"""A language server that reports each line with BAD in it. Its arguments are the ways in which it is odd.

`def NAME` declares a name, and `use NAME` is an error unless some file declares that name.
"""

import glob
import json
import os
import re
import sys
import threading

ODD = set(sys.argv[1:])
documents = {}
opened = set()
writing = threading.Lock()
loaded = False
reloaded = False


def send(**message):
    body = json.dumps({"jsonrpc": "2.0", **message}).encode()
    with writing:
        sys.stdout.buffer.write(b"content-length: %d\r\n\r\n%s" % (len(body), body))
        sys.stdout.flush()


def receive():
    length = int(sys.stdin.buffer.readline().split()[1])
    sys.stdin.buffer.readline()
    return json.loads(sys.stdin.buffer.read(length))


def ask(method, params):
    send(id=method, method=method, params=params)
    while (message := receive()).get("id") != method:
        backlog.append(message)
    return message


def sources():
    """The text of each file. As in pyright, a file that is not open keeps its byte-order mark."""
    texts = {}
    for path in glob.glob(f"{os.getcwd()}/**/*.txt", recursive=True) + glob.glob(f"{os.getcwd()}/.*/*.txt"):
        with open(path, "rb") as file:
            content = file.read()
        texts[f"file://{path}"] = content.decode("utf-16" if content.startswith(b"\xff\xfe") else "utf-8", "replace")
    return texts | {uri: documents[uri] for uri in opened}


def is_bad(line):
    if line.startswith("use "):
        return not any(f"def {line[4:]}" in text.splitlines() for text in sources().values())
    return "BAD" in line


def bad_lines(uri):
    return [n for n, line in enumerate(documents[uri].splitlines()) if is_bad(line)]


def matches(pattern, text):
    for n, line in enumerate(text.splitlines()):
        for found in re.finditer(pattern, line):
            span = {"start": {"line": n, "character": found.start()}, "end": {"line": n, "character": found.end()}}
            yield found[0], span


def rename(uri, position, new_name):
    name = re.match(r"\w*", documents[uri].splitlines()[position["line"]][position["character"] :])[0]
    return {
        other: [{"range": span, "newText": new_name} for _, span in matches(rf"\b{name}\b", text)]
        for other, text in sources().items()
    }


def at(line):
    return {"start": {"line": line, "character": 0}, "end": {"line": line, "character": 1}}


def problems(uri):
    return [{"range": at(line), "message": "bad"} for line in bad_lines(uri)]


def publish(uri, found, version=None):
    params = {"uri": uri, "diagnostics": found, "version": version if "versions" in ODD else None}
    send(method="textDocument/publishDiagnostics", params=params)


def publish_out_of_order(uri, found, version):
    publish(uri, found, version)
    publish(uri, [], version - 1)


def report_status(quiescent):
    send(method="experimental/serverStatus", params={"health": "ok", "quiescent": quiescent})


def run_flycheck():
    """Reports the end of a check while the error of an earlier one is still published, as a busy rust-analyzer does."""
    for uri in documents:
        publish(uri, [{"range": at(0), "severity": 1, "source": "rustc", "message": "of older content"}])
    for kind in ("begin", "end"):
        send(method="$/progress", params={"token": "rust-analyzer/flycheck/0", "value": {"kind": kind}})


def start(params):
    with open("/tmp/starts", "a") as log:
        print(json.dumps([os.getcwd(), params["initializationOptions"]]), file=log)
    capabilities = {"textDocumentSync": 1}
    if ODD & {"pull", "failing"}:
        capabilities["diagnosticProvider"] = {}
    if "typescript" in ODD:
        capabilities["executeCommandProvider"] = {"commands": ["typescript.tsserverRequest"]}
    return capabilities


def demand():
    assert ask("client/registerCapability", {"registrations": []})["result"] is None
    assert ask("window/workDoneProgress/create", {"token": 1})["result"] is None
    items = [{"section": "own.level"}, {"section": "absent"}]
    assert ask("workspace/configuration", {"items": items})["result"] == [3, None]
    assert ask("made/up", {})["error"]["code"] == -32601


def take_text(document, text):
    uri = document["uri"]
    documents[uri] = text
    opened.add(uri)
    if "CRASH" in text and "pull" not in ODD:
        sys.exit("out of cheese")
    if "versions" in ODD:
        publish(uri, [], document["version"] - 1)
        threading.Timer(0.6, publish_out_of_order, [uri, problems(uri), document["version"]]).start()
    elif not ODD & {"silent", "pull", "failing", "typescript"}:
        publish(uri, problems(uri))


def answer(method, params):
    global loaded, reloaded
    uri = params.get("textDocument", {}).get("uri")
    if method == "initialize":
        name = "rust-analyzer" if "rust" in ODD else "mock"
        return {"result": {"capabilities": start(params), "serverInfo": {"name": name}}}
    if method == "textDocument/diagnostic" and "rust" in ODD and not reloaded:
        reloaded = True
        report_status(quiescent=False)
        report_status(quiescent=True)
        return {"result": {"kind": "full", "items": []}}
    if method == "textDocument/diagnostic" and "failing" not in ODD:
        if "CRASH" in documents[uri]:
            sys.exit("out of cheese")
        if "HANG" in documents[uri]:
            return None
        return {"result": {"kind": "full", "items": problems(uri)}}
    if method == "textDocument/diagnostic":
        return {"error": {"code": -32603, "message": "no idea"}}
    if method == "workspace/executeCommand":
        command, arguments = params["arguments"]
        loaded = True
        lines = bad_lines(arguments["file"]) if command == "semanticDiagnosticsSync" else []
        body = [
            {"start": {"line": n + 1, "offset": 1}, "text": "bad", "code": 2322, "category": "error"} for n in lines
        ]
        return {"result": {"type": "response", "body": body}}
    if method == "textDocument/definition":
        is_known = loaded or "typescript" not in ODD
        return {"result": {"uri": "file:///workspace/target.txt" if is_known else uri, "range": at(0)}}
    if method == "textDocument/documentSymbol" and "outline" in ODD:
        declared = matches(r"(?<=def )\w+", documents[uri])
        return {"result": [{"name": name, "kind": 12, "range": s, "selectionRange": s} for name, s in declared]}
    if method == "textDocument/rename":
        return {"result": {"changes": rename(uri, params["position"], params["newName"])}}
    if method == "textDocument/hover":
        return None
    return {"error": {"code": -32601, "message": "unknown"}}


print("A banner that is no message")
sys.stdout.flush()
backlog = []
while True:
    message = backlog.pop(0) if backlog else receive()
    method, params = message.get("method"), message.get("params")
    if "id" in message:
        if "busy" in ODD and method == "initialize":
            send(method="$/progress", params={"token": 1, "value": {"kind": "begin"}})
        if reply := answer(method, params):
            send(id=message["id"], **reply)
    elif method == "initialized" and "demanding" in ODD:
        demand()
    elif method == "initialized" and "rust" in ODD:
        report_status(quiescent=True)
    elif method == "rust-analyzer/runFlycheck":
        run_flycheck()
    elif method == "textDocument/didOpen":
        take_text(params["textDocument"], params["textDocument"]["text"])
    elif method == "textDocument/didChange":
        take_text(params["textDocument"], params["contentChanges"][0]["text"])
    elif method == "textDocument/didClose" and "silent" not in ODD:
        opened.discard(params["textDocument"]["uri"])
        publish(params["textDocument"]["uri"], [])
