"""The implementation of `quiesce eval`."""

from pathlib import Path

from quiesce.cli import render
from quiesce.cli.context import COMPLETED, CommandContext
from quiesce.evaluation import attempt, suites
from quiesce.evaluation.task import Task

_COLUMN_FORMATS = {
    **dict.fromkeys(("format", "tool", "arguments", "success"), "{:.0%}"),
    "calls": "{:.1f}",
    "tokens": "{:,.0f}",
    "seconds": "{:.1f}",
}


async def evaluate_models(
    ctx: CommandContext, model_names: list[str], suite: Path | None, limit: int | None, experience: bool
) -> int:
    tasks, settings = suites.load_suite(suite or suites.DEFAULT_SUITE), ctx.agent.manager.resources.models.settings
    if limit is not None and limit < len(tasks):
        tasks = [tasks[index * len(tasks) // limit] for index in range(limit)]

    def print_result(task: Task, failure: str | None) -> None:
        render.print_status(f"  {task.id}: {failure or 'ok'}", "yellow" if failure else "dim")

    scores = []
    for name in model_names or [str(settings.name)]:
        render.print_status(f"{name}, on {len(tasks)} tasks:", "bold")
        model = settings.model_copy(update={"name": name, "fallback": None})
        scores.append((await attempt.evaluate_model(name, model, tasks, print_result, experience=experience)).to_dict())
    if ctx.as_json:
        render.print_json({"models": scores})
        return COMPLETED
    rows = [["MODEL", *map(str.upper, _COLUMN_FORMATS)]]
    for score in scores:
        rows.append(
            [
                score["model"],
                *(
                    "-" if score[key] is None else template.format(score[key])
                    for key, template in _COLUMN_FORMATS.items()
                ),
            ]
        )
    render.print_table(rows)
    return COMPLETED
