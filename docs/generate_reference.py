"""Writes `reference.md` from the docstrings of the public names. Run it after you change one."""

import ast
import functools
import inspect
import re
import textwrap
from importlib import import_module
from pathlib import Path

import docstring_parser

from quiesce import Tool
from quiesce.events import Event

REFERENCE_PATH = Path(__file__).with_name("reference.md")
PUBLIC_MODULES = ("quiesce", "quiesce.tools.builtin", "quiesce.testing", "quiesce.server", "quiesce.events")
NON_USER_PAGES = ("architecture", "benchmarks", "development", "glossary", "reference")
HEADER = """# API reference

`python docs/generate_reference.py` generates this page from the docstrings. The [tutorial](tutorial.md) and the \
how-to pages show how the parts fit together."""


def list_exports(module_name):
    module = import_module(module_name)
    classes = [
        name for name, value in vars(module).items() if inspect.isclass(value) and value.__module__ == module_name
    ]
    return [(name, getattr(module, name)) for name in getattr(module, "__all__", classes) if not name.startswith("_")]


def parse_definition(value):
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


def format_signature(name, function):
    node = parse_definition(function)
    parameters = re.sub(r"^(self|cls)(, |$)", "", ast.unparse(node.args))
    result = f" -> {ast.unparse(node.returns)}" if node.returns and node.name != "__init__" else ""
    signature = f"{'async ' * isinstance(node, ast.AsyncFunctionDef)}{name}({parameters}){result}"
    lines = re.sub(r"(.{60,}?,) (?=\*|\w+: )", r"\1\n    ", signature) if len(signature) > 110 else signature
    return f"```text\n{lines}\n```"


def format_docstring(text):
    """Return the paragraphs of a Google-style docstring in Markdown."""
    parsed = docstring_parser.parse(text or "", docstring_parser.Style.GOOGLE)
    items = [f"- `{parameter.arg_name}`: {parameter.description}" for parameter in parsed.params]
    items += [f"- Returns: {parsed.returns.description}"] if parsed.returns else []
    items += [f"- Raises `{error.type_name}`: {error.description}" for error in parsed.raises]
    paragraphs = (parsed.description or "").strip().split("\n\n")
    return [*(" ".join(text.split()) for text in paragraphs), "\n".join(" ".join(item.split()) for item in items)]


@functools.cache
def list_documented_names():
    """Return the identifiers in the code of the user docs. A class's other members are internal."""
    pages = [path for path in REFERENCE_PATH.parent.glob("*.md") if path.stem not in NON_USER_PAGES]
    return set(re.findall(r"(?:`(?:await )?|\w\.)(?=(\w+))", "\n".join(path.read_text() for path in pages)))


def format_class(name, cls):
    """Return the class's docstring, fields, constructor and documented members."""
    blocks = format_docstring(cls.__doc__ if ast.get_docstring(parse_definition(cls)) else "")
    bases = [base for base in reversed(cls.__mro__) if base.__module__.startswith("quiesce")]
    bases = [base for base in bases if base is cls or base is not Event]  # it has its own section
    nodes = [node for base in bases for node in parse_definition(base).body]
    fields = {node.target.id: ast.unparse(node) for node in nodes if isinstance(node, ast.AnnAssign)}
    if lines := [line for field, line in fields.items() if not field.startswith("_")]:
        blocks.append("\n".join(["```text", *lines, "```"]))
    methods = dict.fromkeys(node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef))
    for method in methods:
        member = getattr(cls, method)
        if method == "__init__" and "Args:" in f"{cls.__doc__}{member.__doc__}":
            blocks += [format_signature(name, member), *format_docstring(inspect.cleandoc(member.__doc__ or ""))]
        elif method[0] != "_" and method in list_documented_names() and member.__doc__:
            signature = [format_signature(method, member)] if callable(member) else []
            blocks += [f"#### {name}.{method}", *signature, *format_docstring(inspect.getdoc(member))]
    return blocks


def render_reference():
    blocks, seen = [HEADER], []
    for module_name in PUBLIC_MODULES:
        blocks.append(f"## {module_name}")
        for name, value in list_exports(module_name):
            if any(value is other for other in seen):
                continue
            seen.append(value)
            blocks.append(f"### {name}")
            if inspect.isclass(value):
                blocks += format_class(name, value)
            elif isinstance(value, Tool):
                blocks.append(f"A tool. The model is told: {' '.join(value.description.split())}")
            else:
                blocks += [format_signature(name, value), *format_docstring(inspect.getdoc(value))]
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    REFERENCE_PATH.write_text(render_reference())
