"""A loopback server with a validating, scripted chat endpoint and a mock external service that logs side effects.

The script is encoded in the user message, so any process can resume any run.
"""

import asyncio
import json
import re
import threading
import time
from collections import Counter, defaultdict

from aiohttp import web


def build_script(*steps):
    """Encode `steps` as a user message. A step is text, a `tool_call`, a list of those,
    {"hang": text} or {"stream_with_delay": text}.

    {"outage": status, "count": n, "id": name, "then": step} fails n requests first.
    "$secret" becomes the latest placeholder.
    """
    return "script " + json.dumps(steps, ensure_ascii=False)


def tool_call(tool, **args):
    return {"tool": tool, "args": args}


def encode_sse(*events):
    return b"".join(b"data: " + json.dumps(event).encode() + b"\n\n" for event in events)


def build_delta(finish_reason=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish_reason}]}


def find_pairing_error(messages):
    unanswered = []
    for index, message in enumerate(messages):
        if message["role"] == "system" and index:
            return "a system message is not first"
        if message["role"] == "tool":
            if message["tool_call_id"] not in unanswered:
                return "a result has no call"
            unanswered.remove(message["tool_call_id"])
        elif unanswered:
            return "a call has no result"
        else:
            unanswered = [call["id"] for call in message.get("tool_calls", ())]
    return "a call has no result" if unanswered else None


class LoopbackServer:
    """An HTTP server that runs on a dedicated thread."""

    def __init__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True, name="test-server")

    def __enter__(self):
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start_server(), self._loop).result()
        return self

    def __exit__(self, *exception):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _start_server(self):
        app = web.Application(client_max_size=10**8)
        app.add_routes(self._get_routes())
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1, access_log=None)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.port = self._runner.addresses[0][1]
        self.url = f"http://127.0.0.1:{self.port}"


class ScriptedServer(LoopbackServer):
    def __init__(self):
        super().__init__()
        self.requests = []
        self.auxiliary_requests = []
        self.auxiliary_replies = []
        self.queued_responses = []  # (status, body, headers), returned in preference to the script
        self.open_streams = self.max_open_streams = 0
        self.log = defaultdict(list)  # by thread: (action, name)
        self.active_resources = defaultdict(dict)  # by thread: key -> (action, name)
        self.changes = defaultdict(list)  # by thread: (time, key, whether it is held from then on)
        self.duplicate_actions = []
        self._failure_counts = Counter()
        self._delayed_tasks = set()
        self._keys = set()

    def _get_routes(self):
        return [web.post("/v1/chat/completions", self._handle_chat), web.post("/world/{action}", self._handle_action)]

    @property
    def env(self):
        return {"QUIESCE_MODEL": "scripted", "OPENAI_BASE_URL": f"{self.url}/v1", "WORLD_URL": self.url}

    def list_actions(self, thread):
        return [f"{action} {name}".strip() for action, name in self.log[thread]]

    async def _handle_action(self, request):
        action, body = request.match_info["action"], await request.json()
        if "land_after" in body:  # applied even if the client has disconnected
            self._delayed_tasks.add(task := asyncio.create_task(self._apply_action(action, body, body["land_after"])))
            await asyncio.shield(task)
        else:
            await self._apply_action(action, body)
        await asyncio.sleep(body.get("delay", 0))
        return web.json_response({})

    async def _apply_action(self, action, body, delay=0):
        thread, key, name = body["thread"], body["key"], body["name"]
        if delay:
            await asyncio.sleep(delay)
        if action.startswith("un"):
            if self.active_resources[thread].pop(key, None):
                self.log[thread].append((action, name))
                self.changes[thread].append((time.time(), key, False))
        else:
            if action != "note" and (action, key) in self._keys:
                self.duplicate_actions.append((thread, action, name))
            self._keys.add((action, key))
            self.log[thread].append((action, name))
            if action != "note":
                self.changes[thread].append((time.time(), key, True))
            if action in ("book", "watch", "login"):
                self.active_resources[thread][key] = (action, name)

    async def _handle_chat(self, request):
        body = await request.json()
        messages = body["messages"]
        if messages[0]["role"] != "system":  # a summary or a review
            self.auxiliary_requests.append(body)
            return web.Response(
                body=encode_sse(
                    build_delta(
                        "stop", content=self.auxiliary_replies.pop(0) if self.auxiliary_replies else '{"ok": true}'
                    )
                )
            )
        self.requests.append(body)
        if self.queued_responses:
            status, content, headers = self.queued_responses.pop(0)
            return web.Response(status=status, body=content, headers=headers)
        if error := find_pairing_error(messages):
            return web.json_response({"error": {"message": error}}, status=400)
        feedback_prefixes = ("Your reply was empty", "[A check")
        user_index = max(
            index
            for index, message in enumerate(messages)
            if message["role"] == "user" and not str(message["content"]).startswith(feedback_prefixes)
        )
        text, step = messages[user_index]["content"], "Hello."
        text = text if isinstance(text, str) else text[0]["text"]
        if text.startswith("script "):  # a worker's script is inside its parent's, and has its own "$secret"
            placeholders = re.findall(r"\[\[secret:\w{8}\]\]", json.dumps(messages))
            steps = json.loads(
                re.sub(r'(?<!\\)"\$secret"', f'"{placeholders[-1] if placeholders else "none"}"', text[7:])
            )
            step = steps[min(sum(message["role"] == "assistant" for message in messages[user_index:]), len(steps) - 1)]
        if isinstance(step, dict) and "outage" in step:
            self._failure_counts[step["id"]] += 1
            if self._failure_counts[step["id"]] <= step["count"]:
                return web.Response(status=step["outage"], headers={"Retry-After": "0"})
            step = step["then"]
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        self.open_streams += 1
        self.max_open_streams = max(self.max_open_streams, self.open_streams)
        try:
            await response.prepare(request)
            await self._stream_reply(response, step if isinstance(step, list) else [step])
        except ConnectionError:  # the client was killed
            pass
        finally:
            self.open_streams -= 1
        return response

    async def _stream_reply(self, response, parts):
        events, call_count = [], 0
        for part in parts:
            if isinstance(part, str):
                events += [build_delta(content=word) for word in re.findall(r"\S+\s*", part)]
            elif "hang" in part:
                await response.write(encode_sse(build_delta(content=part["hang"])))
                await asyncio.sleep(3600)
            elif "stream_with_delay" in part:
                for word in re.findall(r"\S+\s*", part["stream_with_delay"]):
                    await response.write(encode_sse(build_delta(content=word)))
                    await asyncio.sleep(part.get("pause", 0.02))
            else:  # ids repeat from reply to reply, as they do with some providers
                function = {"name": part["tool"], "arguments": json.dumps(part["args"])}
                events.append(
                    build_delta(tool_calls=[{"index": call_count, "id": f"call_{call_count}", "function": function}])
                )
                call_count += 1
        usage = {"choices": [], "usage": {"prompt_tokens": 100, "completion_tokens": 10}}
        await response.write(
            encode_sse(*events, build_delta("tool_calls" if call_count else "stop"), usage) + b"data: [DONE]\n\n"
        )
        await response.write_eof()


def serve_until_killed(pipe):
    """Run a `Server` as a subprocess entry point, and send its environment variables through `pipe`."""
    with ScriptedServer() as server:
        pipe.send(server.env)
        while not threading.Event().wait(1):
            server.requests.clear()
            server.auxiliary_requests.clear()
