"""A stand-in for the program `vllm`. It relays its Unix socket to a `StartedVllm` in the tests' process.

So it starts at once, without importing torch. Like the real one, it has a child that would outlive it.
"""

import asyncio
import json
import os
import subprocess
import sys
from http.client import HTTPConnection

ENGINE = "127.0.0.1", int(os.environ["STAND_IN_PORT"])


async def pass_on(reader, writer):
    while data := await reader.read(1 << 16):
        writer.write(data)
    writer.close()


async def relay(reader, writer):
    answers, requests = await asyncio.open_connection(*ENGINE)
    await asyncio.gather(pass_on(reader, requests), pass_on(answers, writer))


async def serve(path):
    await (await asyncio.start_unix_server(relay, path)).serve_forever()


child = subprocess.Popen(["sleep", "600"])
variables = {name: value for name, value in os.environ.items() if name.startswith(("VLLM_", "CUDA_"))}
started = {"arguments": sys.argv[1:], "variables": variables, "processes": [os.getpid(), child.pid]}
engine = HTTPConnection(*ENGINE)
engine.request("GET", "/", headers={"Started": json.dumps(started)})
engine.getresponse()
print("The stand-in has started.", flush=True)
asyncio.run(serve(next(each.removeprefix("--uds=") for each in sys.argv if each.startswith("--uds="))))
