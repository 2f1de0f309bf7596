"""Runs one job per sandbox, up to 64 at a time, as an evaluation harness does.

Usage: python examples/many.py [IMAGE ...]

Each image gets one job. Without arguments, the script runs 64 jobs in local sandboxes.
"""

import asyncio
import sys

import sandboxctl.aio

MAX_CONCURRENT = 64


async def evaluate(client: sandboxctl.aio.Client, slots: asyncio.Semaphore, number: int, image: str | None) -> bool:
    try:
        async with slots, await client.create(image=image, labels={"example": "many"}) as box:
            await box.write_file("solution.sh", f"echo $(({number} * {number}))")
            result = await box.exec(["sh", "solution.sh"], timeout=600)
            return result.stdout == f"{number * number}\n"
    except sandboxctl.SandboxError as error:
        suffix = " (retryable)" if error.retryable else ""
        print(f"job {number}: {error}{suffix}", file=sys.stderr)
        return False


async def main() -> int:
    images: list[str | None] = list(sys.argv[1:])
    if not images:
        images = [None] * MAX_CONCURRENT
    async with await sandboxctl.aio.connect() as client:
        slots = asyncio.Semaphore(MAX_CONCURRENT)
        jobs = [evaluate(client, slots, number, image) for number, image in enumerate(images)]
        passed = await asyncio.gather(*jobs)
    print(f"{sum(passed)} of {len(passed)} passed")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
