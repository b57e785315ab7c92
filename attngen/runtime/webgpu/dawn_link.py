"""Dawn's objects in a node process, with the interface of wgpu-py's. See dawn_server.mjs."""

import itertools
import json
import re
import struct
import subprocess
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

from attngen.base.errors import DeviceError

DAWN = "Dawn"
DEVICE, QUEUE = 1, 2
_LENGTHS = struct.Struct("=II")
_MAKES_AN_OBJECT = re.compile(r"create|begin|get|finish")
# The calls that can fail for a reason that the caller must know at once.
_AWAITED = re.compile(r"create(?!CommandEncoder)|submit|read|write")


class Link:
    def __init__(self, node: str, environment: Mapping[str, str]) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the process.
        self._process: Any = subprocess.Popen(
            [node, str(Path(__file__).with_name("dawn_server.mjs"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment,
        )
        self._lock, self._numbers = threading.Lock(), itertools.count(QUEUE + 1)
        # Finalisers may run in the middle of a message, so they only leave word here.
        self.dropped: deque[int] = deque()
        self.adapter, _ = self._receive()
        if error := self.adapter.get("error"):
            self._process.communicate()
            raise DeviceError(error)

    def call(self, number: int, method: str, *args: Any) -> Any:
        result = next(self._numbers) if _MAKES_AN_OBJECT.match(method) else 0
        made, awaits = result and Remote(self, result), _AWAITED.match(method)
        payload: list[Any] = [b""]

        def reference(value: Any) -> dict[str, int]:
            if isinstance(value, Remote):
                return {"$": value.number}
            payload[0] = memoryview(value).cast("B")
            return {"$": 0}

        arguments = json.dumps(_with_js_keys(args), default=reference)
        with self._lock:
            dropped = [self.dropped.popleft() for _ in range(len(self.dropped))]
            message = dict(object=number, method=method, args=arguments, result=result)
            try:
                self._send(message | {"dropped": dropped, "awaits": bool(awaits)}, payload[0])
                reply, content = self._receive() if awaits else ({}, None)
            except BaseException:
                # Half a message, as after Ctrl-C, would put every later reply out of step.
                self._process.kill()
                raise
        if error := reply.get("error"):
            raise DeviceError(f"Dawn failed in {method}: {error}")
        return made or content

    def _send(self, message: Mapping[str, Any], payload: Any) -> None:
        text = json.dumps(message).encode()
        try:
            self._process.stdin.writelines((_LENGTHS.pack(len(text), len(payload)), text, payload))
            self._process.stdin.flush()
        except OSError as error:
            raise self._ended() from error

    def _receive(self) -> tuple[dict[str, Any], bytearray]:
        text_size, byte_count = _LENGTHS.unpack(self._read(_LENGTHS.size))
        return json.loads(self._read(text_size)), self._read(byte_count)

    def _read(self, size: int) -> bytearray:
        content = bytearray(size)
        if self._process.stdout.readinto(content) < size:
            raise self._ended()
        return content

    def _ended(self) -> DeviceError:
        status = self._process.wait()
        self._log.seek(0)
        said = self._log.read().decode(errors="replace").strip()[-600:]
        return DeviceError(f"Dawn's node process ended with status {status}. {said}")


class Remote:
    """Any WebGPU object. Keyword arguments become a method's descriptor."""

    def __init__(self, link: Link, number: int) -> None:
        self.link, self.number = link, number
        self.size = 0
        # Dropping a buffer destroys it, which must wait until its commands are submitted.
        self._used: list[Any] = []

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return partial(self._call, _js_name(name))

    def _call(self, method: str, *args: Any, **descriptor: Any) -> Any:
        if self.number > QUEUE and method.startswith(("copy", "clear", "resolve")):
            self._used.append(args)
        made = self.link.call(self.number, method, *args, *[descriptor] * bool(descriptor))
        if method == "createBuffer":
            made.size = descriptor["size"]
        return made

    def read_buffer(self, buffer: "Remote", offset: int = 0, size: int | None = None) -> Any:
        return self._call("readBuffer", buffer, offset, size or buffer.size - offset)

    def __del__(self) -> None:
        if self.number > QUEUE:
            self.link.dropped.append(self.number)


def _with_js_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {_js_name(k): _with_js_keys(x) for k, x in value.items() if x is not None}
    return [_with_js_keys(x) for x in value] if isinstance(value, list | tuple) else value


@cache
def _js_name(name: str) -> str:
    return re.sub(r"_(\w)", lambda match: match[1].upper(), name)
