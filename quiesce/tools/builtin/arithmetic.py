"""`calculator`: exact arithmetic on a parsed expression."""

import ast
import math
import operator
import re
import unicodedata
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from quiesce.errors import ToolError
from quiesce.tools.decorator import tool
from quiesce.utils.text import suggest_name

MAX_LENGTH = 2000
MAX_DIGITS = 4000
_OVERFLOW_MESSAGE = f"The result would have over {MAX_DIGITS} digits."
_SYMBOL_TRANSLATION = str.maketrans({"×": "*", "÷": "/", "−": "-", "^": "**", "π": "pi"})
_DIGIT_GROUPED_NUMBER = re.compile(r"(?<![\d.])[1-9]\d{0,2}(?:,\d{3})+(?!\d)")

Number = Fraction | float


def _estimate_digit_count(value: Number) -> float:
    return math.log10(max(abs(value.numerator), value.denominator)) if isinstance(value, Fraction) else 0


def _compute_power(base: Number, exponent: Number) -> Any:
    if _estimate_digit_count(base) * max(exponent, -exponent) <= MAX_DIGITS:
        return base**exponent
    try:
        return float(base) ** float(exponent)  # a small value, such as compound interest, can have a long fraction
    except OverflowError:
        raise ToolError(_OVERFLOW_MESSAGE) from None


def _to_bounded_integer(value: Number, max_magnitude: int) -> int:
    if value != int(value):
        raise ValueError("expected a whole number")
    if abs(int(value)) > max_magnitude:
        raise ToolError(_OVERFLOW_MESSAGE)
    return int(value)


def _round_half_up(value: Number, decimal_places: Number = Fraction(0)) -> Fraction:
    """Round `value` to `decimal_places`, with ties away from zero."""
    scale = Fraction(10) ** _to_bounded_integer(decimal_places, MAX_DIGITS)
    return (1 if value > 0 else -1) * math.floor(abs(Fraction(value)) * scale + Fraction(1, 2)) / scale


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _compute_power,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_MATH_FUNCTION_NAMES = "sqrt exp log log2 log10 sin cos tan asin acos atan radians degrees floor ceil"
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(math, name) for name in _MATH_FUNCTION_NAMES.split()},
    "abs": abs,
    "min": min,
    "max": max,
    "pow": _compute_power,
    "round": _round_half_up,
    "ln": math.log,
    "factorial": lambda value: math.factorial(_to_bounded_integer(value, 1400)),
}
_CONSTANTS = {"pi": math.pi, "e": math.e}


def _evaluate_node(node: ast.expr) -> Number:
    value: Any
    match node:
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
            value = Fraction(repr(number))
        case ast.Name(id=name) if name in _CONSTANTS:
            value = _CONSTANTS[name]
        case ast.BinOp() if type(node.op) in _OPERATORS:
            value = _OPERATORS[type(node.op)](_evaluate_node(node.left), _evaluate_node(node.right))
        case ast.UnaryOp() if type(node.op) in _OPERATORS:
            value = _OPERATORS[type(node.op)](_evaluate_node(node.operand))
        case ast.Call(func=ast.Name(id=name), keywords=[]) if name in _FUNCTIONS:
            value = _FUNCTIONS[name](*map(_evaluate_node, node.args))
        case ast.Name(id=name) | ast.Call(func=ast.Name(id=name)):
            raise ToolError(f"Can't use {name!r} here. {suggest_name(name, [*_FUNCTIONS, *_CONSTANTS])}")
        case _:
            raise ToolError(f"{ast.unparse(node)!r} is not arithmetic. Use numbers, + - * / // % ** and functions.")
    if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)):
        raise ValueError("the result is not a finite real number")
    result: Number = Fraction(value) if isinstance(value, int) else value
    if _estimate_digit_count(result) > MAX_DIGITS:
        raise ToolError(_OVERFLOW_MESSAGE)
    return result


@tool(read_only=True, public=True)
def calculator(expression: str) -> int | float:
    """Work out an arithmetic expression, such as (12.5 + 3) * 2 or sqrt(2)."""
    if len(expression) > MAX_LENGTH:
        raise ToolError(f"The expression is over {MAX_LENGTH} characters. Split it.")
    text = re.sub("[⁰¹²³⁴-⁹]+", lambda match: f"**{match[0]}", expression)  # NFKC would turn 2³ into 23
    text = " ".join(
        unicodedata.normalize("NFKC", text).translate(_SYMBOL_TRANSLATION).replace("math.", "").split()
    ).rstrip("= ")
    if not re.search("min|max|pow|log|round", text):  # in these functions a comma may separate arguments
        text = _DIGIT_GROUPED_NUMBER.sub(lambda match: match[0].replace(",", ""), text)
    if re.search(r"%\s*[-+]", text):
        raise ToolError("% is the remainder. Write a percentage as a fraction, such as 15/100.")
    try:
        value = _evaluate_node(ast.parse(text, mode="eval").body)
        if isinstance(value, Fraction):
            return int(value) if value.denominator == 1 else float(value)
    except SyntaxError:
        raise ToolError(f"Can't read {expression!r} as arithmetic. Write it like (12.5 + 3) * 15/100.") from None
    except ZeroDivisionError:
        raise ToolError("Division by zero.") from None
    except (ArithmeticError, ValueError, TypeError, RecursionError, MemoryError) as error:
        raise ToolError(f"Can't work that out: {error}.") from None
    return int(value) if value.is_integer() and abs(value) < 1e15 else value
