"""Builds images, and manages those of the `local` backend."""

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import IO

from .. import _io_async as io
from .. import _program, errors
from .._arguments import require_lists, require_strings
from .._output import OutputBuffer
from .._proto.sandboxctl.v1 import build_pb2, image_pb2
from .._target import StrPath
from ..results import Image, Progress
from .connection import CHUNK_BYTES, Connection, to_milliseconds

MAX_DOCKERFILE_BYTES = 1 << 20


class Images:
    """The image methods of `Client`."""

    _connection: Connection

    async def build_image(
        self,
        directory: StrPath,
        *,
        dockerfile: StrPath = "Dockerfile",
        tag: str | None = None,
        target: str | None = None,
        build_args: Mapping[str, str] | None = None,
        profile: str | None = None,
        backend: str | None = None,
        allow_hosts: Sequence[str] = (),
        default_hosts: Sequence[str] = (),
        share: Sequence[str] = (),
        on_withheld: Callable[[str], None] | None = None,
        no_cache: bool = False,
        pull: bool = False,
        timeout: float | None = None,
        on_output: Callable[[bytes], None] | None = None,
    ) -> str:
        """Builds an image, and returns the name to pass to `create`. This needs the `sandboxctl` program.

        `dockerfile` is relative to `directory`. The image is for the backend that `create` would use with `profile`.
        An orchestrator needs a profile with `builds = true`, and cannot pass `tag`, `backend`, `allow_hosts` or `pull`.
        `share` and `on_withheld` are as in `Sandbox.copy`.
        `on_output` gets the build's log, which is untrusted. A step that fails raises `BuildFailed`.
        """
        require_lists(allow_hosts=allow_hosts, default_hosts=default_hosts, share=share)
        require_strings(build_args=build_args)
        dockerfile = Path(directory, dockerfile).absolute()
        options = build_pb2.BuildOptions(
            dockerfile=_read_dockerfile(dockerfile),
            tag=tag,
            target=target,
            arguments=build_args,
            profile=profile,
            backend=backend or "auto",
            allow_hosts=allow_hosts,
            default_hosts=default_hosts,
            no_cache=no_cache,
            pull=pull,
            timeout_ms=to_milliseconds(timeout),
            host_env=self._connection.target.host_env(),
        )
        log = OutputBuffer()
        with tempfile.TemporaryFile() as context:
            selection = [f"--dockerfile={dockerfile}"]
            await io.run_blocking(_program.pack, os.fspath(directory), selection, share, on_withheld, context)
            requests = io.request_stream(_build_requests(options, context))
            try:
                async with aclosing(self._connection.stream(self._connection.builds.Build, requests)) as responses:
                    async for response in responses:
                        if response.image:
                            return str(response.name)
                        log.append(response.output)
                        if on_output and response.output:
                            on_output(response.output)
            except errors.SandboxError as error:
                error.stdout_bytes = log.getvalue()
                raise
        raise errors.Disconnected("the controller ended the build", "try again", retryable=True)

    async def images(self) -> list[Image]:
        """Lists the images of the `local` backend."""
        response = await self._connection.call_with_retry(
            self._connection.images.ListImages, image_pb2.ListImagesRequest()
        )
        return list(response.images)

    async def pull_image(self, name: str, *, on_progress: Callable[[Progress], None] | None = None) -> str:
        """Downloads an image for the `local` backend, and returns its ID. Requires the operator role."""
        request = image_pb2.PullImageRequest(name=name, host_env=self._connection.target.host_env())
        async with aclosing(self._connection.stream(self._connection.images.PullImage, request)) as responses:
            async for response in responses:
                if response.HasField("pulled"):
                    return str(response.pulled.id)
                if on_progress:
                    on_progress(response.progress)
        raise errors.Disconnected("the controller ended the pull", "try again", retryable=True)

    async def import_images(self, archive: IO[bytes], *, tag: str | None = None) -> list[str]:
        """Stores the images of a `docker save` or OCI archive, and returns their names. Requires the operator role."""
        if_lost = errors.interrupted("the images may or may not have been stored", "`images` lists them if they were")
        method = self._connection.images.ImportImages
        response = await self._connection.send_stream(method, _import_requests(archive, tag), if_lost)
        return list(response.names)

    async def export_image(self, name: str, archive: IO[bytes]) -> None:
        """Writes an archive that `docker load` and `import_images` read. Requires the operator role."""
        request = image_pb2.ExportImageRequest(name=name)
        async with aclosing(self._connection.stream(self._connection.images.ExportImage, request)) as responses:
            async for response in responses:
                archive.write(response.data)

    async def remove_image(self, name: str) -> None:
        """Removes a name, or by its ID an image with all its names. Requires the operator role."""
        await self._connection.call_once(self._connection.images.RemoveImage, image_pb2.RemoveImageRequest(name=name))

    async def prune_images(self, *, all: bool = False) -> list[str]:
        """Removes the build cache and the unused images without a name, or `all` unused ones. Returns what went."""
        request = image_pb2.PruneImagesRequest(all=all)
        response = await self._connection.call_with_retry(self._connection.images.PruneImages, request)
        return list(response.names)


def _read_dockerfile(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_DOCKERFILE_BYTES + 1)
        if len(content) > MAX_DOCKERFILE_BYTES:
            raise errors.BuildFailed(f"{path} is larger than 1 MiB", "make it shorter", "limit_exceeded")
        return content.decode()
    except OSError as error:
        raise errors.BuildFailed(f"cannot read {path}: {error.strerror}", "check its path", "not_found") from None
    except UnicodeDecodeError:
        raise errors.BuildFailed(f"{path} is not UTF-8 text", "save it as UTF-8", "invalid_input") from None


def _build_requests(options: build_pb2.BuildOptions, context: IO[bytes]) -> Iterator[build_pb2.BuildRequest]:
    yield build_pb2.BuildRequest(options=options)
    while not context.closed:
        chunk = context.read(CHUNK_BYTES)
        if not chunk:
            yield build_pb2.BuildRequest(end=True)
            return
        yield build_pb2.BuildRequest(context=chunk)


def _import_requests(archive: IO[bytes], tag: str | None) -> Iterator[image_pb2.ImportImagesRequest]:
    yield image_pb2.ImportImagesRequest(tag=tag)
    while chunk := archive.read(CHUNK_BYTES):
        yield image_pb2.ImportImagesRequest(data=chunk)
    yield image_pb2.ImportImagesRequest(commit=True)
