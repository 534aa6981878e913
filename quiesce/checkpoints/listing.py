"""Pagination of a user's runs and threads, newest first. A cursor is the `seq` of the last row of a page."""

from collections.abc import Sequence
from typing import NamedTuple

from quiesce import events as ev
from quiesce.checkpoints import runs
from quiesce.checkpoints.connection import Connection
from quiesce.checkpoints.runs import COLUMNS, Row

_IS_LATEST_IN_THREAD = (
    "NOT EXISTS (SELECT 1 FROM runs later WHERE later.thread_id = runs.thread_id AND later.seq > runs.seq)"
)


class Page(NamedTuple):
    rows: list[Row]
    next_cursor: int | None


def _select_page(
    db: Connection, conditions: list[str], parameters: list[object], limit: int, cursor: int | None
) -> Page:
    sql = f"SELECT seq, {COLUMNS} FROM runs WHERE {' AND '.join(conditions)} AND seq < ? ORDER BY seq DESC LIMIT ?"
    records = db.execute(sql, (*parameters, 2**62 if cursor is None else cursor, limit + 1)).fetchall()
    return Page([Row(*row[1:]) for row in records[:limit]], records[limit - 1][0] if len(records) > limit else None)


def select_run_page(
    db: Connection, limit: int, cursor: int | None, agents: Sequence[str], **filters: str | None
) -> Page:
    active_filters = {name: value for name, value in filters.items() if value is not None}
    is_open = active_filters.get("status") not in (None, *ev.FINAL)
    state_conditions = ["NOT ended" if is_open else "ended"] if "status" in active_filters else []
    # The expression stops the planner from using the user index when the thread or open-run index is more selective.
    columns = [
        "user_id || ''" if name == "user_id" and (is_open or "thread_id" in active_filters) else name
        for name in active_filters
    ]
    conditions = ["kind = 'chat'", *state_conditions, runs.match_agents(agents), *(f"{name} = ?" for name in columns)]
    return _select_page(db, conditions, [*agents, *active_filters.values()], limit, cursor)


def select_thread_page(db: Connection, limit: int, cursor: int | None, *, agents: Sequence[str], user_id: str) -> Page:
    """Return the latest run of each thread, with the `goal` and `created` of the thread's first run."""
    conditions = ["kind = 'chat'", "user_id = ?", runs.match_agents(agents), _IS_LATEST_IN_THREAD]
    page = _select_page(db, conditions, [user_id, *agents], limit, cursor)
    for row in page.rows:
        for first_run in runs.select_runs(
            db, "thread_id = ? AND user_id = ? ORDER BY seq LIMIT 1", row.thread_id, user_id
        ):
            row.goal, row.created = first_run.goal, first_run.created
    return page
