"""What the client for asyncio does in its own way. `_io_sync` has the same names."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from typing import Any, TypeVar

import grpc

from ._target import Target

T = TypeVar("T")
sleep = asyncio.sleep
blocking = asyncio.to_thread


def open_channel(target: Target) -> grpc.aio.Channel:
    options = list(target.options.items())
    if target.credentials:
        return grpc.aio.secure_channel(target.address, target.credentials, options)
    return grpc.aio.insecure_channel(target.address, options)


def beside(work: Callable[[], Coroutine[Any, Any, None]]) -> object:
    return asyncio.create_task(work())


async def settled(value: T | Awaitable[T]) -> T:
    return await value if isinstance(value, Awaitable) else value


async def requests(messages: Iterator[T]) -> AsyncIterator[T]:
    while (message := await asyncio.to_thread(lambda: next(messages, None))) is not None:
        yield message
