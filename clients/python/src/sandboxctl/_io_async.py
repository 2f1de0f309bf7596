"""The I/O primitives of the asyncio client. `_io_sync` defines the same names for the blocking client."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from typing import Any, TypeVar

import grpc

from ._target import Target

T = TypeVar("T")
sleep = asyncio.sleep
run_blocking = asyncio.to_thread


def open_channel(target: Target) -> grpc.aio.Channel:
    options = list(target.options.items())
    if target.credentials:
        return grpc.aio.secure_channel(target.address, target.credentials, options)
    return grpc.aio.insecure_channel(target.address, options)


def spawn(function: Callable[[], Coroutine[Any, Any, None]]) -> object:
    """Runs `function` in a task. Keep the returned handle until it finishes, or the task may be garbage collected."""
    return asyncio.create_task(function())


async def maybe_await(value: T | Awaitable[T]) -> T:
    """Returns the result of a user's callback, which may be a plain function or a coroutine function."""
    if isinstance(value, Awaitable):
        return await value
    return value


async def request_stream(messages: Iterator[T]) -> AsyncIterator[T]:
    """Adapts an iterator that may block, such as one that reads a file, into a gRPC request stream."""
    while (message := await asyncio.to_thread(lambda: next(messages, None))) is not None:
        yield message
