"""A booking service on loopback that applies requests after a delay, even if the client has disconnected."""

import asyncio

from aiohttp import web

from support.server import LoopbackServer


class SlowService(LoopbackServer):
    def __init__(self):
        super().__init__()
        self.bookings, self.log = set(), []
        self._tasks = set()

    def _get_routes(self):
        return [web.post("/bookings", self._create_booking), web.delete("/bookings/{id}", self._delete_booking)]

    async def _create_booking(self, request):
        async def apply_booking():
            await asyncio.sleep(float(request.query.get("delay", 0)))
            self.bookings.add(key)
            self.log.append("applied")

        key = request.headers["Idempotency-Key"]
        self.log.append("received")
        self._tasks.add(task := asyncio.create_task(apply_booking()))
        await asyncio.shield(task)
        return web.json_response({"id": key})

    async def _delete_booking(self, request):
        is_booked = request.match_info["id"] in self.bookings
        self.bookings.discard(request.match_info["id"])
        self.log.append("deleted" if is_booked else "not found")
        return web.Response(status=204 if is_booked else 404)
