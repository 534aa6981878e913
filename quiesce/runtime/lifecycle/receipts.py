"""Builds the receipt from the ledger and the cancel scopes."""

import functools
from collections.abc import Iterable
from dataclasses import replace

from quiesce import events as ev
from quiesce.cancellation.scope import CancelScope
from quiesce.checkpoints.ledger import Ledger, LedgerEntry, mask_payload
from quiesce.runtime.lifecycle.compensation import list_due_hooks


def _create_item(ledger: Ledger, call_id: str, note: str) -> ev.Item:
    if entry := ledger.entries.get(call_id):
        return ev.Item(call_id, entry.call.tool, mask_payload(entry.call.args), note)
    return ev.Item(call_id, "run", {}, note)


def list_unstopped(ledger: Ledger, scopes: Iterable[CancelScope]) -> list[ev.Item]:
    """Return a receipt item for each child of `scopes` that was cancelled but is still running."""
    note = (
        "{} has not returned from a library call or a cleanup clause. Wait for that, or end this process; "
        "the receipt is then updated"
    )
    pool_note = "{} runs in a pool of processes or interpreters. Wait for it; the receipt is then updated"
    return [
        _create_item(ledger, scope.call_id, (note if child.thread else pool_note).format(child.description or "it"))
        for scope in scopes
        for child in scope.list_unstopped()
    ]


def list_running(ledger: Ledger, scopes: Iterable[CancelScope]) -> list[ev.Item]:
    """Return a receipt item for each thread, task and executor job in `scopes` that is left running in the host."""
    return [
        _create_item(ledger, scope.call_id, mask_payload(description))
        for scope in scopes
        for description in scope.list_running()
    ]


def _describe_unknown(entry: LedgerEntry, hooks: list[ev.Hook], confirmed_keys: set[str]) -> str | None:
    """Return the receipt note for a call with an unknown outcome, or None if a retry confirmed its effect."""
    undo_result = entry.hooks["undo"].result if "undo" in hooks else None
    if undo_result == "done":
        return "it was rolled back in case it took effect"
    if entry.call.key in confirmed_keys:
        return None
    if undo_result == "failed":
        return "it may have taken effect. Its hook is still owed; see that line"
    return f"it may have taken effect. Check the service, and reverse it there if needed (its key is {entry.call.key})"


def build_receipt(
    ledger: Ledger, run_id: str, unstopped: Iterable[ev.Item] = (), running: Iterable[ev.Item] = ()
) -> ev.Receipt:
    """Return the receipt of a run whose due hooks have run."""
    receipt = ev.Receipt(unstopped=list(unstopped), running=list(running))
    confirmed_keys = {
        entry.call.key for entry in ledger.entries.values() if entry.call.idempotent and entry.outcome == "ok"
    }
    for entry, hooks, reason in list_due_hooks(ledger):
        call, create_item = entry.call, functools.partial(_create_item, ledger, entry.call.id)
        for hook_run in (entry.hooks[hook] for hook in hooks):
            if hook_run.result == "done":
                (receipt.undone if hook_run.hook == "undo" else receipt.released).append(
                    create_item(mask_payload(hook_run.note))
                )
            elif hook_run.result == "declined":
                receipt.standing.append(create_item(mask_payload(hook_run.note)))
            elif hook_run.is_provisional:
                hint = f"If this process exits first, run `quiesce resume {run_id}` or call recover()"
                receipt.leaked.append(create_item(f"{hook_run.hook} is still owed: {hook_run.note}. {hint}"))
            else:
                hint = f"Fix the cause, then run `quiesce resume {run_id}` or call recover()"
                receipt.leaked.append(
                    create_item(f"{hook_run.hook} failed: {mask_payload(hook_run.note).rstrip('.')}. {hint}")
                )
        if call.effects and entry.outcome == "unknown":
            if (note := _describe_unknown(entry, hooks, confirmed_keys)) is not None:
                receipt.unknown.append(create_item(note))
        elif call.effects and entry.outcome == "ok" and "undo" not in hooks and call.hooks != ["release"]:
            receipt.standing.append(create_item(reason))
    listed_ids = {item.id for item in (*receipt.unknown, *receipt.undone, *receipt.released, *receipt.leaked)}
    for event in reversed(ledger.interruptions):
        stopped = [description for description in event.stopped if description or event.id not in listed_ids]
        receipt.stopped.extend(_create_item(ledger, event.id, mask_payload(description)) for description in stopped)
        if event.cleanup:
            note = (
                f"its cleanup at {event.cleanup} stalled and was interrupted. Check what that code had yet to release"
            )
            receipt.leaked.append(_create_item(ledger, event.id, note))
    for earlier_run in ledger.earlier_runs:
        receipt.undone.extend(
            replace(item, note=f"of the earlier run {earlier_run.id}") for item in earlier_run.receipt.undone
        )
    return receipt
