"""Runs a job in each of many sandboxes, 64 at a time, as an evaluation harness does.

Usage: python examples/many.py [IMAGE ...]. With no image, it runs 64 local sandboxes.
"""

import asyncio
import sys

import sandboxctl.aio

AT_ONCE = 64


async def evaluate(client: sandboxctl.aio.Client, turns: asyncio.Semaphore, number: int, image: str | None) -> bool:
    try:
        async with turns, await client.create(image=image, labels={"example": "many"}) as box:
            await box.write_file("solution.sh", f"echo $(({number} * {number}))")
            result = await box.exec(["sh", "solution.sh"], timeout=600)
            return result.stdout == f"{number * number}\n"
    except sandboxctl.SandboxError as error:
        print(f"job {number}: {error}", "(worth another try)" * error.retryable, file=sys.stderr)
        return False


async def main() -> int:
    images: list[str | None] = [*sys.argv[1:]] or [None] * AT_ONCE
    async with await sandboxctl.aio.connect() as client:
        turns = asyncio.Semaphore(AT_ONCE)
        passed = await asyncio.gather(*(evaluate(client, turns, *job) for job in enumerate(images)))
    print(f"{sum(passed)} of {len(passed)} passed")
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
