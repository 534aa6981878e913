"""The commands that cancel, restore, archive, delete, migrate, index and diagnose."""

from dataclasses import asdict

from quiesce.agent.canary import canary
from quiesce.cli import context, render
from quiesce.cli.context import CommandContext
from quiesce.cli.interactive import SignalHandler, report_run
from quiesce.errors import ConfigError
from quiesce.redaction.known_secrets import KnownSecrets
from quiesce.tools.builtin.documents import DocumentSearch


async def cancel_run(ctx: CommandContext, run_id: str, keep_effects: bool) -> int:
    async with ctx.agent as agent:
        run = await agent.get(run_id.partition("-")[0])
        if run.row.owner is None:  # the hooks run in this process, so a signal must not interrupt them
            with SignalHandler(ctx):
                await run.cancel(rollback=not keep_effects)
        else:
            await run.cancel(rollback=not keep_effects)
    if run.status != "cancelled":
        render.print_status(f"Run {run.id} had already {run.status}.", "yellow")
    report_run(ctx, run, is_answer_printed=True)
    return context.COMPLETED if run.receipt and run.receipt.clean else context.NOT_CLEAN


async def restore_files(ctx: CommandContext, run_id: str) -> int:
    async with ctx.agent as agent:
        files = [str(path) for path in await agent.restore(run_id)]
    if ctx.as_json:
        render.print_json({"restored": files})
    else:
        render.print_output("\n".join(files) or "The run's rollback removed no files.")
    return context.COMPLETED


async def archive_thread(ctx: CommandContext, thread_id: str) -> int:
    async with ctx.agent as agent:
        render.print_output(await agent.archive_thread(thread_id, "json" if ctx.as_json else "markdown"))
    return context.COMPLETED


async def delete_thread(ctx: CommandContext, thread_id: str, force: bool) -> int:
    async with ctx.agent as agent:
        await ctx.store.get_thread_runs(thread_id)  # raises for an unknown id, instead of reporting success
        ended_runs = await agent.delete_thread(thread_id, force=force)
    for run in (run for run in ended_runs if run.receipt and run.receipt.format_lines()):
        render.print_status(f"Run {run.id} {run.status}. {run.receipt}")
    if ctx.as_json:
        render.print_json({"deleted": thread_id})
    else:
        render.print_output(f"Deleted thread {thread_id}.")
    return context.COMPLETED


async def migrate_home(ctx: CommandContext) -> int:
    store, name = ctx.agent.manager.resources.store, ctx.agent.name
    if not store.is_shared:
        raise ConfigError("Set QUIESCE_DATABASE_URL to the target Postgres database, and set QUIESCE_SECRET_KEY.")
    from quiesce.checkpoints.postgres.move import HomeMigration

    await store.register_machine(name)
    counts = await store.db.run((migration := HomeMigration(store.home, name)).run)
    if ctx.as_json:
        render.print_json({"runs": counts["runs"], "memories": counts["memories"], "backup": str(migration.backup)})
    else:
        render.print_output(f"Moved {counts['runs']:,} runs and {counts['memories']:,} memories into {store.location}.")
        render.print_output(
            f"The old files are in {migration.backup}. Delete this backup after verifying the migration."
        )
    return context.COMPLETED


async def index_documents(ctx: CommandContext) -> int:
    async with ctx.agent as agent:
        resources = agent.manager.resources
        indexes = [tool.index for tool in resources.tools.by_name.values() if isinstance(tool, DocumentSearch)]
        if not indexes:
            raise ConfigError("No document paths are configured. Add `search_documents: {paths: [...]}` under tools.")
        for index in indexes:
            await index.refresh(agent.home, resources.config.secrets, lambda kind, text: render.print_status(text))
    file_count, skipped = (
        sum(index.file_count for index in indexes),
        [line for index in indexes for line in index.skipped],
    )
    if ctx.as_json:
        render.print_json({"files": file_count, "skipped": skipped})
    else:
        render.print_output(f"{file_count:,} files are indexed, and {len(skipped):,} were skipped.")
    return context.COMPLETED


async def run_diagnostics(ctx: CommandContext) -> int:
    async with ctx.agent as agent:
        resources, recoverable_ids = agent.manager.resources, await ctx.report_recoverable_runs()
        await resources.tools.load_sources()
    missing = list(map(KnownSecrets(resources.config.secrets).scrub_text, resources.tools.source_errors.values()))
    model = resources.models.settings.name or "".join(
        type(client.model).__name__ for client in resources.models.clients[:1]
    )
    try:
        resources.models.require_model()
    except ConfigError as error:
        model = f"not ready. {error}"
    report = await canary()
    checks = {
        "home": f"{agent.home}, writable",
        **({"database": resources.store.location} if resources.store.is_shared else {}),
        "model": model,
        "tools": ", ".join(resources.tools.by_name) or "none",
        **({"missing": " ".join(missing)} if missing else {}),
        "left behind": ", ".join(recoverable_ids) or "nothing",
        "canary": " ".join(report.problems) or f"stopped clean in {report.stop_seconds * 1000:.0f} ms",
    }
    if ctx.as_json:
        setup = {
            "home": str(agent.home),
            "model": model,
            "tools": list(resources.tools.by_name),
            "left_behind": recoverable_ids,
        }
        render.print_json(
            {
                "ok": report.ok and not recoverable_ids and not missing,
                **setup,
                "missing": missing,
                "canary": asdict(report),
            }
        )
    else:
        render.print_output("\n".join(f"{name:<12} {value}" for name, value in checks.items()))
    return context.FAILED if missing or not report.ok else context.NOT_CLEAN if recoverable_ids else context.COMPLETED
