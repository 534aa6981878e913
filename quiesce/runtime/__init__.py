"""The state of a run in this process, the execution of its calls, and its finalization."""
