"""Stopping a tool, and what it started, without damage to the host process.

`scope` is the entry point. `safe_points` and `stacks` decide where an interrupt may be raised, and
`thread_interrupt` and `task_interrupt` raise it there.
"""
