"""Execution of evaluation tasks, and their aggregate scores."""

import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from quiesce import events as ev
from quiesce.agent.agent import Agent
from quiesce.agent.run import Run
from quiesce.errors import ModelError
from quiesce.evaluation.task import FakeTool, Task, TaskEnvironment
from quiesce.models.client import build_model
from quiesce.models.fallback import Model
from quiesce.settings import Limits, MemorySettings, ModelSettings
from quiesce.tools.definition import Tool
from quiesce.tools.schemas import SchemaTool

MAX_STEPS = 12


def _create_tool(environment: TaskEnvironment, fake: FakeTool) -> Tool[..., Any]:
    return SchemaTool(
        environment.create_function(fake),
        fake.schema,
        name=fake.name,
        description=fake.description,
        read_only=fake.read_only,
    )


async def run_attempt(environment: TaskEnvironment, model: Model, home: str, *, experience: bool = False) -> Run:
    task = environment.task
    tools = [_create_tool(environment, fake) for fake in task.tools]
    options: dict[str, Any] = {
        "name": "eval",
        "database_url": "",
        "memory": MemorySettings(facts=False, experience=experience),
    }
    agent = Agent(
        model, tools=tools, instructions=task.instructions, home=home, limits=Limits(steps=MAX_STEPS), **options
    )
    run = await agent.run(task.goal, user_id="eval")
    await agent.memory.entries(user_id="eval", limit=1)  # waits until the experience is stored
    return run


@dataclass
class Score:
    model: str
    tasks: int = 0
    failures: dict[str, str] = field(default_factory=dict)  # failure reasons by task id
    call_count: int = 0
    well_formed_call_count: int = 0
    expected_call_count: int = 0
    correct_tool_count: int = 0
    correct_argument_count: int = 0
    model_calls: int = 0
    tokens: int = 0
    seconds: float = 0.0

    def add(self, environment: TaskEnvironment, run: Run, seconds: float) -> str | None:
        """Add the metrics of `run`. Return the failure reason, or None if the task succeeded."""
        returns = [event for event in run.events if isinstance(event, ev.ToolReturn)]
        started_call_ids = {event.id for event in run.events if isinstance(event, ev.ToolCall)}
        self.tasks += 1
        self.call_count += len(returns)
        self.well_formed_call_count += sum(
            result.id in started_call_ids or result.outcome == "ok" for result in returns
        )
        self.expected_call_count += len(environment.task.calls)
        self.correct_tool_count += environment.matched_tool_count
        self.correct_argument_count += environment.matched_call_count
        self.model_calls += run.usage.model_calls
        self.tokens += run.usage.total_tokens
        self.seconds += seconds
        if failure := environment.find_failure(run.answer) if run.status == "completed" else run.reason:
            self.failures[environment.task.id] = failure
        return failure

    def to_dict(self) -> dict[str, Any]:
        """Return rates from 0 to 1, and per-task means of calls, tokens and seconds. A zero denominator gives None."""

        def compute_ratio(numerator: float, denominator: int) -> float | None:
            return round(numerator / denominator, 3) if denominator else None

        return {
            "model": self.model,
            "tasks": self.tasks,
            "format": compute_ratio(self.well_formed_call_count, self.call_count),
            "tool": compute_ratio(self.correct_tool_count, self.expected_call_count),
            "arguments": compute_ratio(self.correct_argument_count, self.expected_call_count),
            "success": compute_ratio(self.tasks - len(self.failures), self.tasks),
            "calls": compute_ratio(self.model_calls, self.tasks),
            "tokens": compute_ratio(self.tokens, self.tasks),
            "seconds": compute_ratio(self.seconds, self.tasks),
            "failed": self.failures,
        }


async def evaluate_model(
    name: str,
    model: Model,
    tasks: list[Task],
    on_result: Callable[[Task, str | None], None],
    *,
    experience: bool = False,
) -> Score:
    """Score `model` on `tasks`, and pass each task and its failure reason to `on_result`.

    Raise `ModelError` if the model is unreachable, because a score would be meaningless.
    """
    score = Score(name)
    if isinstance(model, ModelSettings) and str(model.name).partition(":")[0] == "local":
        model = build_model(model)  # loaded once for all tasks
    with tempfile.TemporaryDirectory() as home:
        async with Agent(model, home=home, database_url=""):
            for task in tasks:
                environment, start_time = TaskEnvironment(task), time.monotonic()
                run = await run_attempt(environment, model, home, experience=experience)
                if not score.model_calls and not run.usage.model_calls:
                    raise ModelError(str(run.reason))
                on_result(task, score.add(environment, run, time.monotonic() - start_time))
    return score
