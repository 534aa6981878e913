"""The `Tool` class, its options, and sources of dynamically listed tools."""

import functools
import hashlib
import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypedDict, Unpack

from quiesce.cancellation.stacks import OwnCode
from quiesce.errors import ConfigError
from quiesce.events import Hook, ToolReturn
from quiesce.tools.call import Call
from quiesce.tools.signature import Signature, get_parameters, is_async, unwrap_callable
from quiesce.utils.text import suggest_name


class Options(TypedDict, total=False):
    name: str
    description: str
    confirm: bool | Callable[..., Any] | None
    read_only: bool
    idempotent: bool
    commits: bool
    isolate: bool
    poll: bool
    asks_user: bool
    untrusted: bool
    public: bool
    cache: float
    retries: int
    timeout: float
    origin: Callable[[dict[str, Any]], str | None]


def sanitize_name(name: str) -> str:
    """Return a provider-safe form of `name`. One name with a dot or a non-ASCII character fails the entire request."""
    sanitized = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)
    if name.isascii() and len(name) <= 64:
        return sanitized
    return f"{sanitized.strip('_')[:55] or 'tool'}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"


class Tool[**P, R]:
    """A function that a model can call. Calling the tool directly calls the function, without the runtime.

    Args:
        function: A sync or async callable. Its signature and docstring define the schema.
        **options: Any of the keyword arguments below.

    Keyword Args:
        name: The name shown to the model. Defaults to the function's name.
        description: The description shown to the model. Defaults to the function's docstring.
        confirm: True to always require approval, False to never require it, or a function that takes arguments
            by name and returns a bool or the reason. By default, effects require approval after untrusted input.
        read_only: Whether the tool has no effects.
        idempotent: Whether repeating a call with the same `Call.key` is safe.
        commits: Whether a call prevents the rollback of itself and all earlier calls.
        isolate: Whether to run the function in a separate process.
        poll: Whether repeated calls with the same result are expected. They are delayed with backoff.
        asks_user: Whether the result is the user's reply to the `question` argument.
        untrusted: Whether results may contain third-party text.
        public: Whether results contain no private data.
        cache: Seconds for which to cache a read-only tool's result. Defaults to 0.
        retries: The number of retries after a transient error. Defaults to 2 if read-only or idempotent, else 0.
        timeout: Seconds after which a call is stopped. Defaults to 30.
        origin: A function that maps the arguments to the name of the call's destination. A secret may be sent
            back to its origin.

    Raises:
        ConfigError: If an option is unknown or invalid, or `function` is a generator, an unnamed lambda, or has
            parameters without a JSON schema.
    """

    # Replaces `function` for a tool that operates on the session. A None result means it is waiting for user input.
    run_on_session: Callable[[Any, str, dict[str, Any]], Awaitable[ToolReturn | None]] | None = None
    secrets: Sequence[str] = ()  # the tool's credentials, which the agent redacts wherever they appear

    def __init__(self, function: Callable[P, R], **options: Unpack[Options]) -> None:
        for option in options.keys() - Options.__annotations__.keys():
            raise ConfigError(f"@tool has no option {option!r}. {suggest_name(option, Options.__annotations__)}")
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.wrapped_object: Any = function  # the original function or LangChain tool
        underlying_function = getattr(function, "func", function)
        self.original_name: str = options.get("name") or getattr(
            underlying_function, "__name__", type(underlying_function).__name__
        )
        if self.original_name == "<lambda>":
            raise ConfigError("`name` is required for a lambda, as the model calls by name: tool(..., name=...).")
        self.name = sanitize_name(self.original_name)
        self.confirm = options.get("confirm")
        self.read_only = options.get("read_only", False)
        self.idempotent = options.get("idempotent", False)
        self.commits = options.get("commits", False)
        self.isolate = options.get("isolate", False)
        self.poll = options.get("poll", False)
        self.asks_user = options.get("asks_user", False)  # the result is the user's reply to `question`
        self.untrusted = options.get("untrusted", False)
        self.public = options.get("public", False)
        self.cache = options.get("cache", 0.0)
        if isinstance(self.cache, bool) or not isinstance(self.cache, int | float) or not self.cache >= 0:
            raise ConfigError(f"`cache` of the tool {self.name!r} must be a number of seconds.")
        if self.cache and (self.poll or not self.read_only):
            raise ConfigError(f"`cache` of the tool {self.name!r} requires read_only=True and poll=False.")
        self.retries = options.get("retries", 2 if self.read_only or self.idempotent else 0)
        if not isinstance(self.retries, int) or self.retries < 0:
            raise ConfigError(f"`retries` of the tool {self.name!r} must be a non-negative integer.")
        if self.retries and not (self.read_only or self.idempotent):
            raise ConfigError(f"`retries` on {self.name!r} could repeat its effect, so idempotent=True is required.")
        self.timeout = options.get("timeout", 30.0)
        self.origin = options.get("origin")
        if not isinstance(self.timeout, int | float) or not self.timeout > 0:
            raise ConfigError(f"`timeout` of the tool {self.name!r} must be a positive number of seconds.")
        self.hooks: dict[Hook, Callable[[Call], Any]] = {}
        self.is_async = is_async(function)
        self.returns: Any = Any
        description, self.schema = self._build_description_and_schema()
        self.description = options.get("description") or description
        if not self.original_name.isascii():  # the sanitized name is no longer descriptive
            self.description = f"{self.original_name}: {self.description}"

    def _build_description_and_schema(self) -> tuple[str, dict[str, Any]]:
        if inspect.isgeneratorfunction(self.function) or inspect.isasyncgenfunction(self.function):
            raise ConfigError(f"The tool {self.name!r} is a generator. Return its result instead of yielding.")
        self._signature = Signature(self.function, self.name)
        self.returns = self._signature.returns
        return self._signature.description, self._signature.schema

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Tool[..., R]:
        """Return a tool whose function and hooks are bound to `instance`, when the tool decorates a method."""
        if instance is None:
            return self
        options: Any = {name: getattr(self, name) for name in Options.__annotations__}
        bound: Tool[..., R] = Tool(functools.partial(self.function, instance), **options)
        bound.hooks = {kind: functools.partial(hook, instance) for kind, hook in self.hooks.items()}
        return bound

    def __repr__(self) -> str:
        return f"<tool {self.name}>"

    @functools.cached_property
    def takes_secrets(self) -> bool:
        """Whether any parameter is typed as a secret."""
        return "'format': 'password'" in repr(self.schema)

    @property
    def source_functions(self) -> list[Any]:
        """The unwrapped functions of the tool and its hooks."""
        return [inspect.unwrap(unwrap_callable(function)) for function in (self.function, *self.hooks.values())]

    @functools.cached_property
    def own_code(self) -> OwnCode:
        """The code in which cancellation may interrupt the tool or its hooks."""
        return OwnCode(self.source_functions)

    def undo[H: Callable[[Call], Any]](self, hook: H) -> H:
        """Register the hook that reverts a call's effect when the run fails or is cancelled. Use it as a decorator.

        Args:
            hook: A sync or async function that takes the `Call`. It must be idempotent.

        Returns:
            `hook`, unchanged.
        """
        self.hooks["undo"] = hook
        return hook

    def release[H: Callable[[Call], Any]](self, hook: H) -> H:
        """Register the hook that releases a call's resources, however the run ends. Use it as a decorator.

        Args:
            hook: A sync or async function that takes the `Call`. It must be idempotent.

        Returns:
            `hook`, unchanged.
        """
        self.hooks["release"] = hook
        return hook

    def validate(self, args: dict[str, Any]) -> dict[str, Any]:
        """Validate arguments against the tool's schema.

        Args:
            args: The normalized arguments, by parameter name.

        Returns:
            The arguments, converted to their parameter types.

        Raises:
            ToolError: If `args` does not match the schema.
        """
        return self._signature.validate(args)

    def bind(self, call: Call) -> Callable[[], Any]:
        """Bind the tool's function to a call.

        Args:
            call: The call, with validated `args`.

        Returns:
            A callable without parameters that runs the function.
        """
        return self._signature.bind(self.function, call)

    @functools.cached_property
    def has_own_confirm_policy(self) -> bool:
        """Whether `confirm` also decides approval in a thread that contains untrusted text."""
        predicate = self.confirm
        return predicate is False or (callable(predicate) and "distrust" in get_parameters(predicate))

    def bind_confirm(self, call: Call, distrust: bool) -> Callable[[], Any]:
        """Bind the `confirm` function to a call.

        Its parameters are matched by name to the tool's arguments, `call` and `distrust`. Any other required
        parameter receives all arguments as one dict.

        Args:
            call: The call to check.
            distrust: Whether the thread contains untrusted text.

        Returns:
            A callable without parameters that runs `confirm`.
        """
        assert callable(self.confirm)
        values = {"call": call, **call.args, "distrust": distrust}
        positional_args, keyword_args = [], {}
        for name, parameter in get_parameters(self.confirm).items():
            if parameter.kind is parameter.VAR_KEYWORD:
                keyword_args.update(call.args)
            elif name in values:
                keyword_args[name] = values[name]
            elif parameter.default is parameter.empty:
                positional_args.append(call.args)
        return functools.partial(self.confirm, *positional_args, **keyword_args)

    @property
    def spec(self) -> dict[str, Any]:
        """The tool's definition in the OpenAI function-calling format."""
        function = {"name": self.name, "description": self.description, "parameters": self.schema}
        return {"type": "function", "function": function}


class ToolSource(ABC):
    """A provider of tools that must be queried at run time, such as an MCP server."""

    name: str
    secrets: Sequence[str] = ()

    @abstractmethod
    async def list_tools(self) -> list[Tool[..., Any]]:
        """Return the source's tools. Raise `ToolError` if they are currently unavailable."""

    @abstractmethod
    def close(self) -> None:
        """Release the source's resources, blocking until done. The source can be used again afterwards."""
