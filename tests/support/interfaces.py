"""Adapters that give the agent's entry points a common interface, so that one scenario suite tests them all."""

import asyncio
import json
import signal
from contextlib import suppress

from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command

from support.checks import COMMAND, wait_until


class Interface:
    """`send`, `decide` and `cancel` return the run as a dict. `interrupt` cancels the run once `is_ready()` is true."""

    def __init__(self, agent, thread):
        self.agent, self.thread = agent, thread

    async def get_latest_run(self):
        (row,) = await self.agent.manager.resources.store.queries.list_latest(1, self.thread)
        return (await (await self.agent.get(row.id)).wait()).to_dict()

    async def send_to_waiting(self, text):
        return await self.send(text)

    async def interrupt(self, text, is_ready):
        task = asyncio.create_task(self.send(text))
        await wait_until(is_ready)
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
        return await self.get_latest_run()


class PythonInterface(Interface):
    async def send(self, text):
        self.run = await self.agent.run(text, self.thread)
        return self.run.to_dict()

    async def decide(self, *decisions):
        for request, (verdict, detail) in zip(self.run.pending, decisions, strict=False):
            if verdict == "reply":
                await self.run.reply(detail, request.id)
            else:
                await getattr(self.run, verdict)(request.id, detail)
        return (await self.run.wait()).to_dict()

    async def send_to_waiting(self, text):
        await self.run.send(text)
        return (await self.run.wait()).to_dict()

    async def cancel(self):
        return (await self.run.cancel()).to_dict()


class CliInterface(Interface):
    async def _start_command(self, *arguments):
        options = ["--agent", "support.world:agent", "--json"]
        return await asyncio.create_subprocess_exec(*COMMAND, *arguments, *options, stdin=-3, stdout=-1)

    async def _read_result(self, process, exit_codes=None):
        self.last_run = json.loads((await process.communicate())[0])
        exit_codes = exit_codes or {"completed": 0, "failed": 1, "waiting": 3, "cancelled": 130}
        assert process.returncode == exit_codes[self.last_run["status"]]
        return self.last_run

    async def send(self, text):
        return await self._read_result(await self._start_command("run", text, "--thread", self.thread))

    async def decide(self, *decisions):
        for request, (verdict, detail) in zip(self.last_run["pending"], decisions, strict=False):
            extra_arguments = {
                "approve": ["--args", json.dumps(detail)],
                "deny": ["--reason", detail],
                "reply": [detail],
            }
            await self._read_result(
                await self._start_command(verdict, request["id"], *(extra_arguments[verdict] if detail else []))
            )
        return self.last_run

    async def cancel(self):
        return await self._read_result(await self._start_command("cancel", self.last_run["id"]), {"cancelled": 0})

    async def interrupt(self, text, is_ready):
        process = await self._start_command("run", text, "--thread", self.thread)
        await wait_until(is_ready)
        process.send_signal(signal.SIGINT)
        return await self._read_result(process)


class HttpInterface(Interface):
    def __init__(self, agent, thread, client):
        super().__init__(agent, thread)
        self.client = client

    async def _wait_until_settled(self, id):
        self.last_run = await self.client.wait_until_settled(id)
        return self.last_run

    async def send(self, text):
        return await self._wait_until_settled(
            (await self.client.request_json("POST", "/chat", {"message": text, "thread_id": self.thread}))["id"]
        )

    async def decide(self, *decisions):
        def convert_decision(request, verdict, detail):
            extra_arguments = (
                {"type": "edit", "args": detail} if verdict == "approve" and detail else {"message": detail}
            )
            return {"id": request["id"], "type": verdict, **extra_arguments}

        payload = [
            convert_decision(request, *decision)
            for request, decision in zip(self.last_run["pending"], decisions, strict=False)
        ]
        await self.client.request_json("POST", f"/runs/{self.last_run['id']}/decisions", {"decisions": payload})
        return await self._wait_until_settled(self.last_run["id"])

    async def send_to_waiting(self, text):
        await self.client.request_json("POST", f"/runs/{self.last_run['id']}/messages", {"message": text})
        return await self._wait_until_settled(self.last_run["id"])

    async def cancel(self):
        return await self.client.request_json("POST", f"/runs/{self.last_run['id']}/cancel")

    async def interrupt(self, text, is_ready):
        self.last_run = {"id": await self.client.start(text, self.thread)}
        await wait_until(is_ready)
        return await self.cancel()


class GraphInterface(Interface):
    """`ainvoke`, with decisions in Agent Chat UI's format."""

    def __init__(self, agent, thread, saver):
        super().__init__(agent, thread)
        self.graph, self.config = agent.compile(saver), {"configurable": {"thread_id": thread}}

    async def submit(self, input):
        output = await self.graph.ainvoke(input, self.config)
        return output, [interrupt.value for interrupt in output.get("__interrupt__", ())]

    async def _invoke_graph(self, input):
        output, interrupts = await self.submit(input)
        run = await self.get_latest_run()
        self.action_requests = interrupts[0]["action_requests"] if interrupts else []
        assert [(action["name"], action["args"]) for action in self.action_requests] == [
            (p["tool"], p["args"]) for p in run["pending"]
        ]
        if run["status"] == "completed":
            last_message = output["messages"][-1]
            assert (last_message["content"] if isinstance(last_message, dict) else last_message.content) == run[
                "answer"
            ]
        return run

    async def send(self, text):
        return await self._invoke_graph({"messages": [{"role": "user", "content": text}]})

    async def decide(self, *decisions):
        def convert_decision(request, verdict, detail):
            if verdict != "approve":
                return {"type": "reject" if verdict == "deny" else "respond", "message": detail}
            edited = {"name": request["name"], "args": {**request["args"], **(detail or {})}}
            return {"type": "edit", "edited_action": edited} if detail else {"type": "approve"}

        payload = [
            convert_decision(request, *decision)
            for request, decision in zip(self.action_requests, decisions, strict=False)
        ]
        return await self._invoke_graph(Command(resume={"decisions": payload}))

    async def cancel(self):
        return await self._invoke_graph(Command(resume={"cancel": True}))


class SyncGraphInterface(GraphInterface):
    """`invoke`, which is cancelled from another thread."""

    async def submit(self, input):
        output = await asyncio.to_thread(self.graph.invoke, input, self.config)
        return output, [interrupt.value for interrupt in output.get("__interrupt__", ())]

    async def interrupt(self, text, is_ready):
        task = asyncio.create_task(self.send(text))
        await wait_until(is_ready)
        self.agent.stop()
        return await task


class StreamingGraphInterface(GraphInterface):
    """`astream`, which is cancelled by dropping the stream."""

    async def submit(self, input):
        output, interrupts = None, []
        async for mode, chunk in self.graph.astream(input, self.config, stream_mode=["values", "messages", "custom"]):
            if mode == "values":
                output, interrupts = chunk, [interrupt.value for interrupt in chunk.get("__interrupt__", ())]
        return output, interrupts

    async def interrupt(self, text, is_ready):
        async for event in self.graph.astream({"messages": text}, self.config, stream_mode="custom"):
            if event["type"] == "text" or event.get("tool") == "sleep_for":
                await wait_until(is_ready)
                break
        return await self.get_latest_run()


class NestedGraphInterface(GraphInterface):
    def __init__(self, agent, thread, saver):
        super().__init__(agent, thread, None)
        self.graph = StateGraph(MessagesState).add_node("agent", self.graph).add_edge(START, "agent").compile(saver)


class StudioInterface(GraphInterface):
    def __init__(self, agent, thread, client):
        Interface.__init__(self, agent, thread)
        self.client = client

    async def submit(self, input):
        run_options = {"command": {"resume": input.resume}} if isinstance(input, Command) else {"input": input}
        output = await self.client.runs.wait(self.thread, "agent", if_not_exists="create", **run_options)
        return output, [interrupt["value"] for interrupt in output.get("__interrupt__", ())]

    async def interrupt(self, text, is_ready):
        run = await self.client.runs.create(self.thread, "agent", input={"messages": text}, if_not_exists="create")
        await wait_until(is_ready)
        await self.client.runs.cancel(self.thread, run["run_id"], wait=True)
        return await self.get_latest_run()
