"""Calls the model: fits the prompt to the context window and redacts secrets from the reply."""

import json
import uuid
from functools import cache, partial
from typing import Any

from langchain_core.messages import AIMessage, HumanMessage
from pydantic_core import to_json

from quiesce import events as ev
from quiesce.context import prompt, summarization, view
from quiesce.errors import describe_error
from quiesce.memory.recall import recall_memories
from quiesce.models.client import ModelRequest
from quiesce.models.http_errors import ContextOverflowError
from quiesce.models.replies import MALFORMED_CALLS_KEY, replace_text
from quiesce.nodes.model_stream import ReplyStream, StreamRedactor
from quiesce.nodes.state import State, Update, apply_update
from quiesce.policies import auxiliary_calls, budget, control_tools, outage, progress, response_cache
from quiesce.redaction import filters
from quiesce.redaction.vault import ANY_ORIGIN, map_strings
from quiesce.runtime.calls import approval, taint
from quiesce.runtime.calls.messages import get_short_id
from quiesce.runtime.lifecycle import history
from quiesce.runtime.session import Session
from quiesce.tools import arguments
from quiesce.utils.data_tags import strip_tags
from quiesce.utils.text import estimate_tokens, replace_surrogates

MAX_OVERFLOWS = 4
_TAG_ONLY_ERROR = "Not run: a tag is not the result. Send the call again, with the text that stands between the tags."


def _record_uncheckpointed_reply(session: Session) -> None:
    """Record a "lost" notice if a crash left a reply in the ledger but not in the checkpoint. It is requested again."""
    own_events = [event for event in session.ledger.events if not event.worker]
    reply_count = sum(isinstance(event, ev.ModelCall) and event.purpose == "step" for event in own_events)
    if (
        reply_count - sum(isinstance(event, ev.Notice) and event.kind == "lost" for event in own_events)
        > session.conversation.snapshot["step"]
    ):
        session.journal.record(
            ev.Notice("lost", "The last reply was lost with its process, so the model is asked again.")
        )


class _PromptFitter:
    """Per-run state for fitting prompts to the context window. Sizes are estimated token counts."""

    def __init__(self, session: Session) -> None:
        self._session, self._tagged_messages = session, prompt.TaggedMessageCache()
        self.pending_summary: view.Summary | None = None  # a summary that is not yet stored with a reply
        self.token_cap: int | None = None  # set after a context overflow
        self.token_ratio = 1.0  # reported tokens per estimated token
        self.has_warned = False
        self.excess_tokens: int | None = None  # reported minus estimated tokens of the last call

    def get_token_budget(self) -> int | None:
        client = self._session.model.client
        if client.window is None:
            return self.token_cap
        reserved_tokens = min(client.settings.max_tokens or 2048, client.window // 4)
        return min(int((client.window - reserved_tokens) / self.token_ratio), self.token_cap or client.window)

    async def build_request(self, state: State, *, after_empty_reply: bool) -> tuple[ModelRequest, int]:
        """Return the model request and its estimated token count, summarizing older messages if needed."""
        session, token_budget = self._session, self.get_token_budget()
        is_brief, context_view = (
            session.model.client.uses_actions,
            view.build_view(session, state, self.pending_summary),
        )
        for may_summarize in (True, False):
            context_view.pinned = (
                [*prompt.build_memory_turn(session), *context_view.pinned] if is_brief else context_view.pinned
            )
            system_message, tools = (
                prompt.build_system_message(session, context_view, brief=is_brief),
                control_tools.list_tool_specs(session, state, context_view, brief=is_brief),
            )
            fixed_tokens = (
                view.estimate_message_tokens(system_message)
                + estimate_tokens(to_json(tools).decode())
                + sum(map(view.estimate_message_tokens, context_view.pinned))
            )
            available_tokens = None if token_budget is None else token_budget - fixed_tokens
            if not may_summarize or not (
                message_count := summarization.count_messages_to_summarize(
                    context_view, session.config.context, available_tokens
                )
            ):
                break
            self.pending_summary = await summarization.summarize_messages(
                context_view,
                message_count,
                token_budget,
                lambda text: auxiliary_calls.call_auxiliary_model(session, "summary", text),
            )
            session.journal.record(ev.Notice("fold", f"{message_count} older messages were folded into the summary."))
            context_view = view.build_view(session, state, self.pending_summary)
        messages, run_progress = (
            prompt.build_prompt(
                system_message,
                context_view,
                self._tagged_messages,
                token_budget=available_tokens,
                after_empty_reply=after_empty_reply,
            ),
            progress.get_progress(session, state),
        )
        estimate = (
            fixed_tokens
            + sum(map(view.estimate_message_tokens, messages[1:]))
            - sum(map(view.estimate_message_tokens, context_view.pinned))
        )
        plan = run_progress.plan if run_progress.last_round_succeeded and run_progress.is_plan_current else []
        return ModelRequest(messages, tools, plan, create_redactor=lambda: StreamRedactor(session)), estimate

    def calibrate_estimates(self, reply: AIMessage, estimate: int) -> None:
        """Calibrate the estimates against the usage in `reply`, and warn if the prompt appears to be truncated."""
        reported_tokens = reply.usage_metadata["input_tokens"] if reply.usage_metadata else 0
        self.excess_tokens = (reported_tokens or estimate) - estimate
        self.token_ratio = min(3.0, max(1.0, reported_tokens / estimate)) if estimate > 1000 else self.token_ratio
        if 1000 < reported_tokens < estimate * 0.4 and not self.has_warned:
            self.has_warned = True
            text = (
                f"The endpoint read {reported_tokens:,} tokens of about {estimate:,}, so the prompt may be truncated. "
                "Give its server a larger window, or set the model's context_window."
            )
            self._session.journal.record(ev.Notice("warning", text))


async def call_model(session: Session, state: State, *, after_empty_reply: bool = False) -> Update:
    """Request the model's next message and return the state update. An empty reply is discarded."""
    user_messages: list[Any] = [
        HumanMessage(message.text, id=message.id) for message in session.conversation.list_unread(state)
    ]
    state = apply_update(state, {"messages": user_messages})
    stream = ReplyStream(session)
    try:
        await _load_memories(session, state)
        if reply := response_cache.get_cached_response(session, state):
            stream.finish(reply)
            session.control.stop("completed")
        else:
            reply = await _request_reply(session, state, stream, after_empty_reply=after_empty_reply)
    except BaseException:
        session.model.partial_text = stream.finish(None)
        raise
    if reply is None:
        session.model.partial_text = stream.finish(None)
        return {"messages": user_messages}
    replies = [reply] if reply.tool_calls or reply.text.strip() else []
    return {"messages": [*user_messages, *replies], "step": state["step"] + 1}


async def _load_memories(session: Session, state: State) -> None:
    """Load the user's memories once per run. A failure records a warning and does not fail the run."""
    if session.model.recalled_memories is None and session.row.user_id is not None:
        session.model.recalled_memories, extractor = [], session.resources.extractor
        user_texts = [
            str(message.text)
            for message in (*session.conversation.history[-40:], *state["messages"])
            if message.type == "human"
        ]
        goal, previous_text = session.ledger.goal.text, "".join(user_texts[-2:-1])
        try:
            session.model.recalled_memories = (
                await session.tasks.race(
                    recall_memories(extractor, session.row, goal, previous_text, session.host.store)
                )
                or []
            )
        except Exception as error:
            session.journal.record(
                ev.Notice("warning", session.vault.redact(f"The memory can't be read. {describe_error(error)}"))
            )


async def _request_reply(
    session: Session, state: State, stream: ReplyStream, *, after_empty_reply: bool
) -> AIMessage | None:
    """Call the model, shortening the prompt after a context overflow. Return None if the run stops first."""
    session.memoize(_record_uncheckpointed_reply)  # once
    fitter, overflow_count, response = session.memoize(_PromptFitter), 0, None
    request, estimate = await fitter.build_request(state, after_empty_reply=after_empty_reply)
    min_tokens = view.estimate_message_tokens(request.messages[-1])  # used until the endpoint reports usage
    budget.check_prompt_limits(
        session, state, min_tokens if fitter.excess_tokens is None else estimate + fitter.excess_tokens
    )
    while not session.control.stopping:
        try:
            send_request = partial(
                session.resources.models.call_model, session.model.client, request, stream.handle_event
            )
            response = await outage.call_with_retries(
                session, partial(session.model.call, send_request), stream.handle_event
            )
            break
        except ContextOverflowError as error:
            token_budget, overflow_count, previous_estimate = fitter.get_token_budget(), overflow_count + 1, estimate
            fitter.token_cap = (
                int(estimate * 0.6)
                if token_budget is None or token_budget >= estimate or not error.window
                else token_budget
            )
            request, estimate = await fitter.build_request(state, after_empty_reply=after_empty_reply)
            if overflow_count > MAX_OVERFLOWS or estimate >= previous_estimate:
                raise
            stream.handle_event(ev.Retry("The prompt was too long for the model, so it was shortened."))
    if response is None:
        return None
    (session.model.client, reply), seconds = response
    stream.finish(reply := _sanitize_reply(session, state, reply))
    auxiliary_calls.record_model_call(session, session.model.client, reply, estimate, seconds)
    fitter.calibrate_estimates(reply, estimate)
    if fitter.pending_summary and (reply.tool_calls or reply.text.strip()):
        reply.response_metadata[history.SUMMARY_KEY], fitter.pending_summary = fitter.pending_summary, None
    return reply


def _filter_reply(message: AIMessage, output_filters: list[filters.Filter]) -> None:
    if isinstance(reasoning := message.additional_kwargs.get("reasoning_content"), str):
        message.additional_kwargs["reasoning_content"] = filters.apply_filters(output_filters, reasoning)
    if isinstance(message.content, str):
        message.content = filters.apply_filters(output_filters, message.content)
    elif (text := filters.apply_filters(output_filters, str(message.text))) != message.text:
        message.content = replace_text(message.content, text)


def _strip_data_tags(session: Session, state: State, message: AIMessage) -> None:
    """Remove the data tags that wrap tool results from the tool call arguments in `message`."""

    @cache
    def get_result_ids() -> set[str]:
        return {
            get_short_id(earlier_message.id)
            for earlier_message in (*session.conversation.history, *state["messages"])
            if earlier_message.type == "tool"
        }

    def strip_argument(index: int, text: str) -> str:
        if (stripped := strip_tags(text, get_result_ids()) if "data-" in text else text) is None:
            message.response_metadata.setdefault(MALFORMED_CALLS_KEY, {})[str(index)] = _TAG_ONLY_ERROR
        return text if stripped is None else stripped

    for index, call in enumerate(message.tool_calls):
        call["args"] = map_strings(call["args"], partial(strip_argument, index))


def _sanitize_reply(session: Session, state: State, message: AIMessage) -> AIMessage:
    """Redact, filter and normalize `message` in place, give it a unique id, and return it."""

    def redact_value(value: Any) -> Any:
        return map_strings(value, lambda text: session.vault.redact(text, ANY_ORIGIN))

    _strip_data_tags(session, state, message)
    for call in message.tool_calls:
        call["name"], call["args"] = (
            replace_surrogates(call["name"]),
            approval.redact_arguments(session, call["name"], call["args"]),
        )
    message.content, message.additional_kwargs = redact_value(message.content), redact_value(message.additional_kwargs)
    names = [call["name"] for call in message.tool_calls]
    if (
        session.config.output
        and names == [control_tools.FINAL_ANSWER]
        and MALFORMED_CALLS_KEY not in message.response_metadata
    ):
        args = arguments.normalize_arguments(
            message.tool_calls[0]["args"], control_tools.get_output_schema(session.config.output)
        )
        message.content, message.tool_calls = json.dumps(args, ensure_ascii=False), []
    if session.model.recalled_memories:
        message.response_metadata[taint.TAINT_TAGS_KEY] = taint.PRIVATE
    if output_filters := session.config.filters:
        _filter_reply(message, output_filters)
    if message.id is None or any(
        earlier_message.id == message.id for earlier_message in (*session.conversation.history, *state["messages"])
    ):
        message.id = str(uuid.uuid4())  # otherwise it keeps the id that its chunks were streamed under
    return message
