"""Generates the gRPC stubs in `_proto`, and the blocking client in `_sync`. Neither directory is committed."""

import re
import shutil
from importlib.metadata import version
from pathlib import Path

from grpc_tools import protoc

PACKAGE_DIR = Path(__file__).resolve().parent / "src/sandboxctl"
PROTO_DIR = PACKAGE_DIR.parents[3] / "proto"
STUBS_DIR = PACKAGE_DIR / "_proto"
ASYNC_DIR = PACKAGE_DIR / "_async"
SYNC_DIR = PACKAGE_DIR / "_sync"

# Regular expressions that turn the asyncio client into the blocking client. They also apply to comments and strings.
ASYNC_TO_SYNC = {
    r"\basync (def|for|with) ": r"\1 ",
    r"\bawait ": "",
    r"\bAsync(Iterator|Generator)\b": r"\1",
    r"\b__a(enter|exit)__\b": r"__\1__",
    r"\baclosing\b": "closing",
    r" \| Awaitable\[\w+\]": "",
    r"\b_io_async\b": "_io_sync",
}


def generate() -> list[str]:
    """Generates both directories, and returns the package requirements that the stubs have at run time."""
    for directory in (STUBS_DIR, SYNC_DIR):
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
    generate_stubs()
    generate_sync_client()
    return stub_requirements()


def generate_stubs() -> None:
    outputs = [f"--{kind}_out={STUBS_DIR}" for kind in ("python", "pyi", "grpc_python")]
    protos = [str(path) for path in PROTO_DIR.glob("*/v1/*.proto")]
    if protoc.main(["protoc", f"-I{PROTO_DIR}", *outputs, *protos]) != 0:
        raise SystemExit(f"Cannot compile the .proto files in {PROTO_DIR}. Build from a complete checkout.")

    # protoc assumes that the proto packages are top-level modules, so move their imports and names under `_proto`.
    for file in list(STUBS_DIR.rglob("*.py*")):
        text = file.read_text()
        text = re.sub(r"(?m)^from (?=sandbox(ctl|d)\.v1 )", "from sandboxctl._proto.", text)
        text = re.sub(r"(?<=DESCRIPTOR, ')(?=sandbox)", "sandboxctl._proto.", text)
        file.write_text(text)
    for directory in [STUBS_DIR, *STUBS_DIR.glob("*"), *STUBS_DIR.glob("*/v1")]:
        (directory / "__init__.py").touch()


def generate_sync_client() -> None:
    for file in ASYNC_DIR.glob("*.py"):
        text = file.read_text()
        for pattern, replacement in ASYNC_TO_SYNC.items():
            text = re.sub(pattern, replacement, text)
        (SYNC_DIR / file.name).write_text(f"# Generated from ../_async/{file.name}.\n{text}")


def stub_requirements() -> list[str]:
    """The stubs need grpcio and protobuf runtimes that are at least as new as their generator."""
    stub = (STUBS_DIR / "sandboxd/v1/file_pb2.py").read_text()
    protobuf_version = re.findall(r"Protobuf Python Version: (\S+)", stub)[0]
    return [f"grpcio>={version('grpcio-tools')}", f"protobuf>={protobuf_version}"]


if __name__ == "__main__":
    generate()
