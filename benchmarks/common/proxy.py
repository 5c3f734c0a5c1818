"""A proxy in front of an S3 server, which makes it seem distant and shows what was asked of it."""

import asyncio
import re
import threading
from contextlib import suppress
from urllib.parse import urlsplit

_REQUEST = re.compile(rb"([A-Z]+ /\S*) HTTP/1\.1\r\n")


class Proxy:
    """Passes connections on to a server, holds back each request, notes it, and counts the replies' bytes."""

    def __init__(self, server: str) -> None:
        self._server = urlsplit(server)
        self.delay, self.bytes = 0.0, 0
        self.requests: list[str] = []  # such as `GET /bucket/key`
        loop = asyncio.new_event_loop()
        self._listener = loop.run_until_complete(asyncio.start_server(self._serve, "127.0.0.1", 0))
        self.endpoint = f"http://127.0.0.1:{self._listener.sockets[0].getsockname()[1]}"
        threading.Thread(target=loop.run_forever, daemon=True).start()

    async def _serve(self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        from_server, to_server = await asyncio.open_connection(self._server.hostname, self._server.port, limit=2**20)
        replies = asyncio.create_task(self._pass_replies(from_server, to_client))
        with suppress(ConnectionError):
            while data := await from_client.read(2**20):
                if request := _REQUEST.match(data):  # a client waits for each reply, so a request starts a read
                    self.requests.append(request[1].decode())
                    await asyncio.sleep(self.delay)
                to_server.write(data)
        to_server.close()
        await replies

    async def _pass_replies(self, from_server: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        with suppress(ConnectionError):
            while data := await from_server.read(2**20):
                self.bytes += len(data)
                to_client.write(data)
                await to_client.drain()
        to_client.close()
