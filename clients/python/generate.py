"""Writes the two parts of the package that are not written by hand: the gRPC stubs, and the blocking client."""

import re
import shutil
from importlib.metadata import version
from pathlib import Path

from grpc_tools import protoc

PACKAGE = Path(__file__).resolve().parent / "src/sandboxctl"
CONTRACTS = PACKAGE.parents[3] / "proto"
BLOCKING = {
    r"\basync (def|for|with) ": r"\1 ",
    r"\bawait ": "",
    r"\bAsync(Iterator|Generator)\b": r"\1",
    r"\b__a(enter|exit)__\b": r"__\1__",
    r"\baclosing\b": "closing",
    r"\bAwaitable\[(\w+)\]": r"\1",
    r"\b_io_async\b": "_io_sync",
}


def generate() -> list[str]:
    """Returns the requirements of the stubs."""
    stubs, blocking = PACKAGE / "_proto", PACKAGE / "_sync"
    for folder in (stubs, blocking):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
    outputs = [f"--{kind}_out={stubs}" for kind in ("python", "pyi", "grpc_python")]
    if protoc.main(["protoc", f"-I{CONTRACTS}", *outputs, *map(str, CONTRACTS.glob("*/v1/*.proto"))]) != 0:
        raise SystemExit(f"The contracts in {CONTRACTS} cannot be compiled. Build from a whole checkout.")
    for file in list(stubs.rglob("*.py*")):
        own = re.sub(r"(?m)^from (?=sandbox(ctl|d)\.v1 )", "from sandboxctl._proto.", file.read_text())
        file.write_text(re.sub(r"(?<=DESCRIPTOR, ')(?=sandbox)", "sandboxctl._proto.", own))
    for folder in [stubs, *stubs.glob("*"), *stubs.glob("*/v1")]:
        (folder / "__init__.py").touch()

    for file in (PACKAGE / "_async").glob("*.py"):
        text = file.read_text()
        for pattern, replacement in BLOCKING.items():
            text = re.sub(pattern, replacement, text)
        (blocking / file.name).write_text(f"# Generated from ../_async/{file.name}.\n{text}")

    runtime = re.findall(r"Protobuf Python Version: (\S+)", (stubs / "sandboxd/v1/file_pb2.py").read_text())[0]
    return [f"grpcio>={version('grpcio-tools')}", f"protobuf>={runtime}"]


if __name__ == "__main__":
    generate()
