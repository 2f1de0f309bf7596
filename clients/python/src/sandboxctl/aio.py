"""The asyncio client for sandboxctl.

async with await sandboxctl.aio.connect() as client, await client.create() as box:
    print((await box.exec("uname")).stdout)
"""

from ._async.client import Client, connect
from ._async.process import Process
from ._async.sandbox import Sandbox

__all__ = ["Client", "Process", "Sandbox", "connect"]
