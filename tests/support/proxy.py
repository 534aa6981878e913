"""A TCP proxy on loopback that injects network faults between a client and the test Postgres."""

import asyncio
from contextlib import suppress


class TcpProxy:
    def __init__(self, port):
        self._port, self._writers = port, []
        self.is_disconnected = False
        self.break_on = None  # (pattern, is_delivered): close the next connection that sends `pattern`

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._handle_connection, "127.0.0.1", 0)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *exception):
        self._server.close()
        self.disconnect()

    def disconnect(self):
        self.is_disconnected = True
        for writer in self._writers:
            writer.close()

    async def _handle_connection(self, reader, writer):
        if self.is_disconnected:
            return writer.close()
        upstream_reader, upstream_writer = await asyncio.open_connection("127.0.0.1", self._port)
        self._writers += [writer, upstream_writer]

        async def forward_data(source, target):
            with suppress(OSError):
                while data := await source.read(65536):
                    if source is reader and self.break_on and self.break_on[0] in data:
                        (_, is_delivered), self.break_on = self.break_on, None
                        writer.close()
                        target.write(data if is_delivered else b"")
                        break
                    target.write(data)
            target.close()

        return await asyncio.gather(forward_data(reader, upstream_writer), forward_data(upstream_reader, writer))
