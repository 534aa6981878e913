"""Generated programs release every acquired resource, whichever library call the interrupt is armed in."""

import itertools
import math
import textwrap

from hypothesis import given, settings
from hypothesis import strategies as st

from quiesce.cancellation.stacks import OwnCode
from quiesce.cancellation.thread_interrupt import InterruptibleThread, ToolInterrupt

LIBRARY_SOURCE = """
class FakeResource:
    def __init__(self, arm, arm_at):
        self.arm, self.arm_at, self.call_count, self.held_count, self.late_effect_count = arm, arm_at, 0, 0, 0

    def record_call(self):
        self.call_count += 1
        if self.call_count == self.arm_at:
            self.arm()
        return self.call_count % 3 != 0

    def apply_effect(self, is_protected):
        self.late_effect_count += self.call_count >= self.arm_at and not is_protected
        self.record_call()

    def acquire(self):
        self.record_call()
        self.held_count += 1
        return self.record_call() or True

    def release(self, *exception):
        self.record_call()
        self.held_count -= 1
        self.record_call()

    __enter__, __exit__ = acquire, release
"""
library_namespace = {}
exec(compile(LIBRARY_SOURCE, "/site-packages/resource.py", "exec"), library_namespace)

HELPERS_SOURCE = """
from contextlib import contextmanager

@contextmanager
def hold_resource(resource):
    resource.acquire()
    resource.record_call()
    try:
        yield
    finally:
        resource.release()

class ResourceGuard:
    def __init__(self, resource):
        self.resource = resource
    def __enter__(self):
        self.resource.acquire()
        self.resource.record_call()
    def __exit__(self, *exception):
        self.resource.record_call()
        self.resource.release()
"""
BLOCKS = [
    "with resource:\n{}",
    "with resource, resource:\n{}",
    "with (\n    resource,\n    hold_resource(resource),\n):\n{}",
    "with ResourceGuard(resource):\n{}",
    "resource.acquire()\ntry:\n{}\nfinally:\n    resource.apply_effect(True)\n    resource.release()",
    "acquired = resource.acquire()\nif acquired:\n  try:\n{}\n  finally:\n    resource.release()",
    "try:\n{}\nexcept BaseException:\n    resource.apply_effect(True)",
    "try:\n{}\nexcept ValueError as error:\n    raise",
    "for _ in range(2):\n{}",
    "for _ in range(2):\n  try:\n    1 / (not resource.record_call())\n  except ZeroDivisionError:\n    break\n"
    "try:\n{}\nfinally:\n    pass",
    "for _ in range(2):\n  if resource.record_call():\n{}",
    "while resource.call_count < 60:\n    resource.record_call()\n{}",
    "while True:\n{}\n    if resource.call_count > 40 or not resource.record_call(): break",
    "if resource.record_call():\n{}\nelse:\n    resource.apply_effect(False)",
]
STATEMENTS = [
    "resource.apply_effect(False)",
    "resource.apply_effect(\n    False\n)",
    "pass",
    "with resource: pass",
    "resource.acquire()\nresource.apply_effect(True)\nresource.release()",
    "[value for value in range(2)]",
]
programs = st.recursive(
    st.sampled_from(STATEMENTS),
    lambda inner: st.builds(
        lambda block, parts: block.format(textwrap.indent("\n".join(parts), "    ")),
        st.sampled_from(BLOCKS),
        st.lists(inner, min_size=1, max_size=3),
    ),
    max_leaves=8,
)


@settings(max_examples=150)
@given(programs)
def test_interrupt_leaks_no_resource_and_prevents_later_effects(body):
    namespace = {}
    exec(
        f"{HELPERS_SOURCE}\ndef run_tool(resource):\n{textwrap.indent(body, '    ')}\n    resource.apply_effect(False)",
        namespace,
    )
    for arm_at in itertools.count(1):
        thread = InterruptibleThread(OwnCode())
        resource = library_namespace["FakeResource"](lambda thread=thread: thread.arm(math.inf), arm_at)
        try:
            thread.run(namespace["run_tool"], resource)
        except ToolInterrupt:
            pass
        finally:
            thread.close()
        assert (resource.held_count, resource.late_effect_count) == (0, 0), f"armed in call {arm_at} of:\n{body}"
        if resource.call_count < arm_at or arm_at > 80:
            break
