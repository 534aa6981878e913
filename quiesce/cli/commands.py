"""The Typer commands and their options. Implementations are imported lazily, to keep `--help` fast."""

from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

app = typer.Typer(
    help="Turn a goal into work done with tools, and always stop clean.",
    epilog="Exit codes: 0 completed, 1 failed, 2 bad input, 3 waiting, 4 not clean, 130 cancelled.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

AgentSpec = Annotated[str | None, Option("--agent", metavar="MODULE:ATTRIBUTE", help="Use this Agent of yours.")]
Config = Annotated[Path | None, Option("--config", metavar="FILE", help="Use this file, not quiesce.yaml.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Thread = Annotated[str | None, Option("--thread", metavar="ID", help="The conversation.")]
User = Annotated[str | None, Option("--user", metavar="ID", help="By default, local.")]
RunId = Annotated[str, Argument(metavar="RUN", help="A run's id, or the start of it.")]
ThreadId = Annotated[str, Argument(metavar="THREAD")]
RequestId = Annotated[str, Argument(metavar="REQUEST", help="A request's id.")]


def _dispatch_command(
    handler_path: str, agent: str | None, config: Path | None, as_json: bool, *arguments: Any
) -> None:
    """Import and run `handler_path`, a "module.function" in `quiesce.cli`, and exit with its return code."""
    try:
        from quiesce.cli.context import CommandContext

        module_name, _, function_name = handler_path.partition(".")
        handler = getattr(import_module(f"quiesce.cli.{module_name}"), function_name)
        raise typer.Exit(CommandContext(agent, config, as_json).run_command(handler, *arguments))
    except KeyboardInterrupt:
        raise typer.Exit(130) from None


@app.command("run")
def run_goal(
    text: Annotated[list[str], Argument(metavar="TEXT", help="The goal, or - to read it from stdin.")],
    thread: Thread = None,
    user: User = None,
    agent: AgentSpec = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Work on a goal, and print the answer."""
    _dispatch_command("runs.run_goal", agent, config, json, " ".join(text), thread, user)


@app.command("chat")
def run_chat(
    thread: Thread = None, user: User = None, agent: AgentSpec = None, config: Config = None, json: Json = False
) -> None:
    """Talk, turn by turn. Ctrl-C cancels a turn, and Ctrl-D leaves."""
    _dispatch_command("runs.run_chat", agent, config, json, thread, user)


@app.command("runs")
def list_runs(
    limit: Annotated[int, Option(min=1, max=1_000_000, help="How many to list.")] = 20,
    thread: Thread = None,
    agent: AgentSpec = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """List the latest runs."""
    _dispatch_command("queries.list_runs", agent, config, json, limit, thread)


@app.command("show")
def show_run(run: RunId, agent: AgentSpec = None, config: Config = None, json: Json = False) -> None:
    """Replay a run, with times and tokens."""
    _dispatch_command("queries.show_run", agent, config, json, run)


@app.command("approve")
def approve_request(
    request: RequestId,
    args: Annotated[str | None, Option(metavar="JSON", help="Change these arguments first.")] = None,
    always: Annotated[bool, Option("--always", help="Allow its tool or host for the rest of the thread.")] = False,
    agent: AgentSpec = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Let a call run, and go on."""
    _dispatch_command("runs.approve_request", agent, config, json, request, args, always)


@app.command("deny")
def deny_request(
    request: RequestId,
    reason: Annotated[str | None, Option(metavar="TEXT", help="Tell the model why.")] = None,
    agent: AgentSpec = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Refuse a call, and go on."""
    _dispatch_command("runs.deny_request", agent, config, json, request, reason)


@app.command("reply")
def reply_to_request(
    request: RequestId,
    text: Annotated[list[str], Argument(metavar="TEXT")],
    agent: AgentSpec = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Answer a question, and go on."""
    _dispatch_command("runs.reply_to_request", agent, config, json, request, " ".join(text))


@app.command("resume")
def resume_run(run: RunId, agent: AgentSpec = None, config: Config = None, json: Json = False) -> None:
    """Go on with a run that waits, crashed or leaked."""
    _dispatch_command("runs.resume_run", agent, config, json, run)


@app.command("cancel")
def cancel_run(
    run: RunId,
    keep: Annotated[bool, Option("--keep", help="Keep its work: release, but don't undo.")] = False,
    agent: AgentSpec = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Stop a run in any process, and roll it back."""
    _dispatch_command("manage.cancel_run", agent, config, json, run, keep)


@app.command("restore")
def restore_files(run: RunId, agent: AgentSpec = None, config: Config = None, json: Json = False) -> None:
    """Bring back the files that a rollback took away."""
    _dispatch_command("manage.restore_files", agent, config, json, run)


@app.command("archive")
def archive_thread(thread: ThreadId, agent: AgentSpec = None, config: Config = None, json: Json = False) -> None:
    """Print a thread as redacted Markdown or JSON."""
    _dispatch_command("manage.archive_thread", agent, config, json, thread)


@app.command("delete")
def delete_thread(
    thread: ThreadId,
    force: Annotated[bool, Option("--force", help="Give up on its leaks.")] = False,
    agent: AgentSpec = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """End a thread's runs, and erase it."""
    _dispatch_command("manage.delete_thread", agent, config, json, thread, force)


@app.command("eval")
def evaluate_models(
    models: Annotated[list[str] | None, Argument(metavar="[MODEL]...", help="By default, the one that is set.")] = None,
    suite: Annotated[Path | None, Option(metavar="FILE", help="Your own tasks, as YAML or JSON Lines.")] = None,
    limit: Annotated[int | None, Option(min=1, help="Only this many, spread over the suite.")] = None,
    experience: Annotated[bool, Option("--experience", help="Show each task the earlier, similar ones.")] = False,
    config: Config = None,
    json: Json = False,
) -> None:
    """Compare models on tasks that are judged by their effects."""
    _dispatch_command("evaluate.evaluate_models", None, config, json, models or [], suite, limit, experience)


memory = typer.Typer(
    help="See and change what is remembered about a user.", no_args_is_help=True, rich_markup_mode=None
)
app.add_typer(memory, name="memory")
MemoryId = Annotated[str, Argument(metavar="ID", help="As `memory list` shows it.")]
TextArgument = Annotated[list[str], Argument(metavar="TEXT")]


@memory.command("list")
def list_memories(
    limit: Annotated[int, Option(min=1, max=10_000_000, help="How many to list.")] = 100,
    user: User = None,
    agent: AgentSpec = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """List the latest memories."""
    _dispatch_command("memory.list_memories", agent, config, json, user, limit)


@memory.command("search")
def search_memories(
    text: TextArgument, user: User = None, agent: AgentSpec = None, config: Config = None, json: Json = False
) -> None:
    """Show the facts that fit a question."""
    _dispatch_command("memory.search_memories", agent, config, json, user, " ".join(text))


@memory.command("add")
def add_memory(
    text: TextArgument, user: User = None, agent: AgentSpec = None, config: Config = None, json: Json = False
) -> None:
    """Remember a fact."""
    _dispatch_command("memory.add_memory", agent, config, json, user, " ".join(text))


@memory.command("correct")
def correct_memory(
    id: MemoryId,
    text: TextArgument,
    user: User = None,
    agent: AgentSpec = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Put a text in the place of a fact."""
    _dispatch_command("memory.correct_memory", agent, config, json, user, id, " ".join(text))


@memory.command("forget")
def delete_memories(
    id: Annotated[str | None, Argument(metavar="[ID]")] = None,
    delete_all: Annotated[bool, Option("--all", help="All of the user's memories.")] = False,
    user: User = None,
    agent: AgentSpec = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Erase a memory."""
    _dispatch_command("memory.delete_memories", agent, config, json, user, id, delete_all)


Host = Annotated[str, Option(metavar="ADDRESS", help="The address to listen on.")]


@app.command("serve")
def run_server(
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    host: Host = "127.0.0.1",
    work: Annotated[bool, Option(help="With Postgres, whether it also works on runs.")] = True,
    agent: AgentSpec = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Serve the agent over HTTP, with a console."""
    _dispatch_command("serve.run_server", agent, config, json, host, port, work)


@app.command("worker")
def run_worker(
    port: Annotated[int | None, Option(min=0, max=65535, help="For /health and /metrics.")] = None,
    host: Host = "127.0.0.1",
    agent: AgentSpec = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Work on the runs in a shared Postgres."""
    _dispatch_command("serve.run_worker", agent, config, json, host, port)


@app.command("move")
def migrate_home(agent: AgentSpec = None, config: Config = None, json: Json = False) -> None:
    """Move the home into the Postgres at QUIESCE_DATABASE_URL."""
    _dispatch_command("manage.migrate_home", agent, config, json)


@app.command("index")
def index_documents(agent: AgentSpec = None, config: Config = None, json: Json = False) -> None:
    """Bring the index of the documents up to date."""
    _dispatch_command("manage.index_documents", agent, config, json)


@app.command("doctor")
def run_diagnostics(agent: AgentSpec = None, config: Config = None, json: Json = False) -> None:
    """Check the set-up, and prove that a run stops clean."""
    _dispatch_command("manage.run_diagnostics", agent, config, json)
