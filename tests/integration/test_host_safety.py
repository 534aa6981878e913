"""Cancellation leaves the host's resources and background work intact, and the receipt lists what was stopped."""

import asyncio
import contextlib
import contextvars
import importlib
import logging
import multiprocessing
import os
import pickle
import queue
import select
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import anyio
import pydantic
import pytest
import tenacity
from psycopg_pool import ConnectionPool
from support.checks import is_alive, wait_until

from quiesce import Agent, Call, tool
from quiesce.testing import ScriptedModel, call

APPROVAL_TOOL = tool(lambda: None, name="approval", confirm=True)


async def cancel_during_call(function, is_started, **options):
    """Cancel a run of `function` once `is_started()` is true. Return the run and the cancel duration in seconds."""
    tool_under_test = tool(function, name="tool_under_test", **{"read_only": True, **options})
    run = await Agent(ScriptedModel([call(tool_under_test)]), tools=[tool_under_test]).start("Go")
    await wait_until(is_started)
    await asyncio.sleep(0.05)
    start_time = time.monotonic()
    return await run.cancel(), time.monotonic() - start_time


async def run_to_status(function, final_status):
    """Return a run that has called `function` and ended with `final_status`."""
    tool_under_test = tool(function, name="tool_under_test")
    model = ScriptedModel([call(tool_under_test), "Done." if final_status == "completed" else call(APPROVAL_TOOL)])
    return await (await Agent(model, tools=[tool_under_test, APPROVAL_TOOL]).run("Go")).cancel()


async def test_connection_pool_wait_is_not_interrupted(postgres):
    log = []

    def run_query():
        log.append("waiting")
        with pool.connection():
            log.append("continued")

    with ConnectionPool(postgres.url(), min_size=1, open=True) as pool:
        with pool.connection():
            run, seconds = await cancel_during_call(run_query, lambda: log)
            assert seconds < 2.5 and "library call" in run.receipt.unstopped[0].note
        await wait_until(lambda: run.receipt.clean)
        assert log == ["waiting"] and pool.get_stats()["pool_available"] == 1


async def test_import_is_not_interrupted(tmp_path, monkeypatch):
    (tmp_path / "slow_module.py").write_text("import time\nfor _ in range(25):\n    time.sleep(0.1)\nVALUE = 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    log = []

    def import_module():
        importlib.import_module("slow_module")
        log.append("continued")

    run, _ = await cancel_during_call(import_module, lambda: "slow_module" in sys.modules)
    await wait_until(lambda: run.receipt.clean)
    assert sys.modules.pop("slow_module").VALUE == 1 and not log


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("clause", ["finally", "enter", "exit"])
async def test_in_progress_cleanup_completes(clause, is_async):
    log = []

    def run_steps():
        for step in range(5):
            log.append(step)
            time.sleep(0.15)

    async def run_steps_async():
        for step in range(5):
            log.append(step)
            await asyncio.sleep(0.15)

    @contextlib.contextmanager
    def open_resource():
        run_steps() if clause == "enter" else None
        yield
        run_steps() if clause == "exit" else None

    @contextlib.asynccontextmanager
    async def open_resource_async():
        await (run_steps_async() if clause == "enter" else asyncio.sleep(0))
        yield
        await (run_steps_async() if clause == "exit" else asyncio.sleep(0))

    def run_tool():
        try:
            with open_resource():
                pass
        finally:
            run_steps() if clause == "finally" else None
        log.append("continued")

    async def run_child():
        try:
            async with open_resource_async():
                pass
        finally:
            await (run_steps_async() if clause == "finally" else asyncio.sleep(0))
        log.append("continued")

    async def run_tool_async():
        await asyncio.gather(run_child())
        log.append("continued")

    run, _ = await cancel_during_call(run_tool_async if is_async else run_tool, lambda: log)
    assert log == [0, 1, 2, 3, 4] and run.receipt.clean


async def test_finally_clause_can_run_subprocess():
    def run_tool():
        try:
            subprocess.run("touch started; sleep 30", shell=True)
        finally:
            subprocess.run("sleep 0.6; touch cleaned", shell=True)

    run, _ = await cancel_during_call(run_tool, Path("started").exists)
    assert Path("cleaned").exists() and run.receipt.clean


@pytest.mark.parametrize("is_async", [False, True])
async def test_stalled_cleanup_is_interrupted_and_reported(is_async):
    log = []

    def run_tool():
        try:
            log.append("started")
            time.sleep(30)
        finally:
            while True:
                pass

    async def run_tool_async():
        try:
            log.append("started")
            await asyncio.sleep(30)
        finally:
            await asyncio.sleep(30)

    run, _ = await cancel_during_call(run_tool_async if is_async else run_tool, lambda: log)
    assert not run.receipt.unstopped and "cleanup at test_host_safety.py" in run.receipt.leaked[0].note


async def test_library_callback_is_not_interrupted():
    log, logger = [], logging.Logger("slow")

    class Handler(logging.Handler):
        def emit(self, record):
            log.append("started")
            time.sleep(0.3)
            log.append("ended")

    def run_tool():
        logger.warning("Hello")
        log.append("continued")

    logger.addHandler(Handler())
    await cancel_during_call(run_tool, lambda: log)
    assert log == ["started", "ended"]


async def test_retry_decorator_does_not_delay_or_suppress_interrupt():
    attempts = []

    @tenacity.retry(wait=tenacity.wait_fixed(20), retry=tenacity.retry_if_exception_type(BaseException))
    def fetch():
        attempts.append(1)
        raise OSError

    run, _ = await cancel_during_call(lambda: fetch(), lambda: attempts)
    assert attempts == [1] and run.receipt.clean


async def test_helper_is_not_called_after_native_call_returns():
    log, values = [], queue.SimpleQueue()

    def record_value(value):
        log.append(value)

    run, _ = await cancel_during_call(lambda: log.append("started") or record_value(values.get()), lambda: log)
    values.put("continued")
    await wait_until(lambda: run.receipt.clean)
    assert log == ["started"]


async def test_cancelling_tool_cancels_nested_run():
    log = []
    wait = tool(lambda: log.append("started") or time.sleep(30), name="wait", read_only=True)
    inner = Agent(ScriptedModel([call(wait)]), tools=[wait], name="inner")
    run, _ = await cancel_during_call(lambda: inner.run_sync("Go"), lambda: log)
    assert run.receipt.clean and [row.status for row in await inner.manager.resources.store.queries.list_latest(1)] == [
        "cancelled"
    ]


@pytest.mark.parametrize("final_status", ["completed", "cancelled"])
@pytest.mark.parametrize("kind", ["thread", "task", "own executor", "host executor"])
async def test_background_work_of_finished_call_stops_only_on_cancel(kind, final_status):
    steps, tasks = [], []

    def run_steps():
        for step in range(20):
            steps.append(step)
            time.sleep(0.05)

    async def run_steps_async():
        for step in range(20):
            steps.append(step)
            await asyncio.sleep(0.05)

    async def start_background_work():
        match kind:
            case "thread":
                threading.Thread(target=run_steps, name="run_steps").start()
            case "task":
                tasks.append(asyncio.create_task(run_steps_async()))
            case "own executor":
                ThreadPoolExecutor().submit(run_steps)
            case "host executor":
                host_executor.submit(run_steps)
        await asyncio.sleep(0.02)

    with ThreadPoolExecutor() as host_executor:
        receipt = (await run_to_status(start_background_work, final_status)).receipt
        should_survive = final_status == "completed" or kind == "host executor"
        assert receipt.clean and "run_steps" in (receipt.running if should_survive else receipt.stopped)[0].note
        assert not (receipt.stopped if should_survive else receipt.running)
        await asyncio.sleep(1.3)
        assert (len(steps) == 20) == should_survive


def test_background_task_outlives_run_sync():
    finished = threading.Event()

    async def start_task():
        start_task.task = asyncio.create_task(set_finished())

    async def set_finished():
        await asyncio.sleep(0.3)
        finished.set()

    assert Agent(ScriptedModel([call(start_task), "Done."]), tools=[start_task]).run_sync("Go").receipt.running
    assert finished.wait(5)


@pytest.mark.parametrize("kind", [queue.Queue, queue.SimpleQueue])
@pytest.mark.parametrize("is_in_flight", [False, True])
async def test_idle_thread_survives_cancel(kind, is_in_flight):
    records, consumed = kind(), []

    def consume_records():
        while (record := records.get()) is not None:
            time.sleep(0.2)
            consumed.append(record)

    def start_consumer():
        threading.Thread(target=consume_records, name="consumer", daemon=True).start()
        records.put("first")
        consumed.append("started")
        time.sleep(30 * is_in_flight)

    run = (
        (await cancel_during_call(start_consumer, lambda: consumed))[0]
        if is_in_flight
        else await run_to_status(start_consumer, "cancelled")
    )
    assert run.receipt.clean and [item.note for item in run.receipt.running] == ["the thread consumer"]
    records.put("second")
    records.put(None)
    await wait_until(lambda: consumed == ["started", "first", "second"])


async def test_cancel_stops_pending_timer():
    fired = []
    run = await run_to_status(lambda: threading.Timer(0.6, lambda: fired.append(1)).start(), "cancelled")
    await asyncio.sleep(0.8)
    assert not fired and run.receipt.stopped


async def test_detached_work_survives_cancel():
    started, release = [], threading.Event()

    async def run_tool(call: Call):
        with call.detach():
            started.append(subprocess.Popen(["sleep", "30"]))
            started.append(asyncio.create_task(asyncio.sleep(30)))
            started.append(threading.Thread(target=lambda: release.wait(30)))
            started[-1].start()
        await asyncio.sleep(30)

    run, _ = await cancel_during_call(run_tool, lambda: started)
    process, task, thread = started
    with process:
        assert is_alive(process.pid) and not task.done() and thread.is_alive() and not run.receipt.running
        process.kill()
    task.cancel()
    release.set()


async def test_host_process_pool_first_used_in_run_survives_cancel():
    with ProcessPoolExecutor(1) as pool:
        await run_to_status(lambda: pool.submit(abs, -1).result(), "cancelled")
        assert pool.submit(abs, -2).result() == 2


def test_tool_without_source_is_interrupted_at_safe_points():
    program = """
import threading
from quiesce import Agent, tool
from quiesce.testing import ScriptedModel, call
lock = threading.Condition(threading.Lock())
@tool(timeout=0.01, read_only=True)
def spin(n: int):
    while True:
        with lock: sum(range(200))
Agent(ScriptedModel([*(call(spin, n=n) for n in range(8)), "Sorry."]), tools=[spin], review=False).run_sync("Go")
print(lock.acquire(timeout=1))
"""
    result = subprocess.run([sys.executable], input=program, capture_output=True, text=True, timeout=60)
    assert result.stdout == "True\n", result.stderr


async def test_monitoring_is_disabled_after_interrupt():
    log = []
    await cancel_during_call(lambda: log.append(1) or time.sleep(30), lambda: log)
    await wait_until(lambda: not sys.monitoring.get_events(4))
    assert sys.monitoring.get_tool(4) == "quiesce"


@pytest.mark.parametrize("entry", ['agent.run_sync("Hi")', 'agent.compile().invoke({"messages": "Hi"})'])
def test_gevent_host_raises_config_error(entry):
    program = f"""
from gevent import monkey
monkey.patch_all()
from quiesce import Agent, ConfigError
from quiesce.testing import ScriptedModel
agent = Agent(ScriptedModel("Hello."))
try:
    {entry}
except ConfigError as error:
    print(error)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert "gevent" in result.stdout and "gthread" in result.stdout and "Traceback" not in result.stderr


async def test_patched_functions_are_picklable():
    await run_to_status(lambda: None, "completed")
    assert [pickle.loads(pickle.dumps(function)) for function in (time.sleep, os.system)] == [time.sleep, os.system]


async def test_call_blocked_on_lock_inside_statement_is_reported_unstopped():
    log, lock = [], threading.Lock()

    def get_token():
        with lock:
            return "token"

    with lock:
        run, _ = await cancel_during_call(lambda: log.append("started") or log.append(get_token()), lambda: log)
        assert run.receipt.unstopped
    await wait_until(lambda: run.receipt.clean)


@pytest.mark.parametrize("delegate", [asyncio.shield, asyncio.gather, "thread"])
async def test_delegated_cleanup_completes(delegate):
    log = []

    async def release_resource():
        log.append("started")
        await asyncio.sleep(0.3)
        log.append("released")

    async def run_tool():
        try:
            await asyncio.sleep(0)
        finally:
            await (
                asyncio.to_thread(asyncio.run, release_resource())
                if delegate == "thread"
                else delegate(release_resource())
            )

    await cancel_during_call(run_tool, lambda: log)
    assert log == ["started", "released"]


async def test_long_for_loop_in_finally_counts_as_progress():
    log = []
    body = "".join(f"\n            log.count(item + {number})" for number in range(30))
    source = "def run_tool():\n    try:\n        log.count(0)\n    finally:\n        for item in range(20):"
    exec(
        f"{source}{body}\n            log.append(wait([], [], [], 0.1))",
        namespace := {"log": log, "wait": select.select},
    )
    run, _ = await cancel_during_call(namespace["run_tool"], lambda: log)
    await wait_until(lambda: run.receipt.clean)
    assert len(log) == 20


@pytest.mark.parametrize(
    "kind", ["context", "instance", "coroutine", "asyncio.run", "anyio task", "anyio thread", "validated", "pool"]
)
async def test_tool_code_is_interrupted_for_every_launch_method(kind):
    steps = []

    def run_steps():
        while True:
            steps.append(1)
            time.sleep(0.02)

    async def run_steps_async():
        steps.append(1)
        await asyncio.sleep(30)

    class CallableWorker:
        def __call__(self):
            run_steps()

    def run_tool():
        if kind == "asyncio.run":
            asyncio.run(run_steps_async())
        elif kind == "validated":
            validated()
        elif kind == "pool":
            with multiprocessing.get_context("fork").Pool(2) as pool:
                steps.append(1)
                pool.map(time.sleep, [30])
        else:
            targets = {"context": (contextvars.copy_context().run, run_steps), "instance": (CallableWorker(),)}
            target, *args = targets.get(kind) or (asyncio.run, run_steps_async())
            (thread := threading.Thread(target=target, args=args)).start()
            thread.join()

    async def run_tool_async():
        async with anyio.create_task_group() as group:
            group.start_soon(run_steps_async) if kind == "anyio task" else await anyio.to_thread.run_sync(run_steps)

    validated = pydantic.validate_call(run_steps)
    run, _ = await cancel_during_call(run_tool_async if kind.startswith("anyio") else run_tool, lambda: steps)
    step_count = len(steps)
    await asyncio.sleep(0.1)
    assert run.receipt.clean and run.receipt.stopped and len(steps) == step_count


async def test_host_task_survives_cancel_of_awaiting_tool():
    log, warm_up = [], asyncio.create_task(asyncio.sleep(0.5, "warm"))

    async def run_tool():
        log.append("started")
        await warm_up

    run, _ = await cancel_during_call(run_tool, lambda: log)
    assert run.receipt.clean and await warm_up == "warm"


async def test_tool_threads_are_non_daemon_by_default():
    async with Agent(tools=[tool(lambda: threading.Thread().daemon, name="check")]) as agent:
        assert (await agent.call("check")).data is False
