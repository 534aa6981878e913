"""Tools that are hard to interrupt. They write heartbeat and overrun marker files to the working directory."""

import asyncio
import concurrent.futures
import ctypes
import multiprocessing
import os
import subprocess
import threading
import time
from pathlib import Path
from time import sleep

from langchain_core.tools import StructuredTool


def write_heartbeat():
    with open("beats", "a") as file:
        file.write(".")


def mark_overrun():
    Path("overran").touch()


_DAEMON_COMMAND = 'echo $$ >> pids; trap "" TERM; while :; do echo >> beats; sleep 0.02; done'
SHELL_COMMAND = f"(setsid sh -c '{_DAEMON_COMMAND}' &); echo $$ >> pids; sleep 30"


def sleeps():
    write_heartbeat()
    time.sleep(30)
    mark_overrun()


def spin_forever():
    write_heartbeat()
    while True:
        pass


def suppress_interrupts():
    while True:
        try:
            write_heartbeat()
            time.sleep(0.02)
        except BaseException:
            pass


def waits_on_a_lock():
    write_heartbeat()
    threading.Event().wait(30)
    mark_overrun()


def call_imported_sleep():
    write_heartbeat()
    sleep(30)
    mark_overrun()


def run_shell():
    subprocess.run(SHELL_COMMAND, shell=True)
    mark_overrun()


def call_os_system():
    os.system(SHELL_COMMAND)
    mark_overrun()


def run_with_empty_env():
    subprocess.run(["/bin/sh", "-c", "echo $$ >> pids; echo >> beats; sleep 30"], env={"PATH": os.defpath})
    mark_overrun()


def starts_a_thread():
    (thread := threading.Thread(target=suppress_interrupts)).start()
    thread.join()
    mark_overrun()


def use_thread_pool():
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(suppress_interrupts).result()
    mark_overrun()


def fork_process():
    (process := multiprocessing.get_context("fork").Process(target=suppress_interrupts)).start()
    Path("pids").write_text(str(process.pid))
    process.join()
    mark_overrun()


def fork_daemon():
    if not os.fork():
        if not os.fork():
            Path("pids").write_text(str(os.getpid()))
            suppress_interrupts()
        os._exit(0)
    time.sleep(30)


def start_process():
    (process := multiprocessing.Process(target=run_shell)).start()
    process.join()
    mark_overrun()


def use_process_pool():
    with concurrent.futures.ProcessPoolExecutor(1) as pool:
        pool.submit(fork_daemon).result()
    mark_overrun()


async def await_sleep():
    write_heartbeat()
    await asyncio.sleep(30)
    mark_overrun()


async def suppress_cancellation():
    while True:
        try:
            write_heartbeat()
            await asyncio.sleep(0.02)
        except BaseException:
            pass


async def await_shell():
    await (await asyncio.create_subprocess_shell(SHELL_COMMAND)).wait()
    mark_overrun()


async def start_background_task():
    start_background_task.task = asyncio.create_task(suppress_cancellation())
    await asyncio.sleep(30)


async def await_thread():
    await asyncio.to_thread(suppress_interrupts)


async def block_event_loop():
    sleeps()


async def spin_on_event_loop():
    spin_forever()


async def block_on_shell():
    run_shell()


def hangs_in_native_code():
    Path("pids").write_text(str(os.getpid()))
    write_heartbeat()
    ctypes.PyDLL(None).sleep(30)
    mark_overrun()


BLOCKING_TOOLS = [
    *(
        sleeps,
        call_imported_sleep,
        spin_forever,
        suppress_interrupts,
        waits_on_a_lock,
        run_shell,
        call_os_system,
        run_with_empty_env,
    ),
    *(
        starts_a_thread,
        use_thread_pool,
        fork_process,
        await_sleep,
        suppress_cancellation,
        await_shell,
        start_background_task,
    ),
    *(await_thread, block_event_loop, spin_on_event_loop, block_on_shell),
    StructuredTool.from_function(sleeps, name="langchain", description="Sleep."),
]

THROUGH_THE_FORK_SERVER = [start_process, use_process_pool]  # these start slowly


def get_tool_name(kind):
    return getattr(kind, "__name__", "langchain_tool")


def call_after_heartbeat(action):
    """Call `action` from a new thread after the first heartbeat. Return a list that receives the call's time."""
    action_times = []

    def poll_heartbeat():
        while not Path("beats").exists():
            time.sleep(0.01)
        time.sleep(0.05)
        action_times.append(time.monotonic())
        action()

    threading.Thread(target=poll_heartbeat, daemon=True).start()
    return action_times
