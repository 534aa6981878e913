"""Masks emails, phone numbers, payment cards and Chinese ID numbers in the audit trail."""

import re
from typing import Any

from quiesce.utils.text import truncate

_EMAIL = re.compile(r"(?<![\w.+-])[\w.+-]{1,64}@(?=[\w-]{1,63}\.[a-z])", re.I | re.ASCII)
_NUMBER = re.compile(r"(?<![A-Za-z0-9_.])[+(]?\d(?:[ ().-]{0,2}\d){6,22}[Xx]?(?![A-Za-z0-9_])", re.ASCII)
_PHONE = re.compile(
    r"\+[\d ().-]{8,}"  # international
    r"|(?:86[ -]?)?1[3-9]\d[ -]?\d{4}[ -]?\d{4}"  # Chinese mobile
    r"|\(?0\d{2,4}\)?[ -]\d{3,4}[ -]?\d{3,4}"  # national, with a trunk prefix
    r"|(?:1[ .-])?\(?\d{3}\)?[ .-]\d{3}[ .-]\d{4}"  # North American
)
_CHINESE_ID = re.compile(r"[1-9]\d{5}(?:19|20)\d\d(?:0[1-9]|1[0-2])[0-3]\d{4}[\dXx]")
_CARD = re.compile(r"[2-6](?:[ -]?\d){12,18}")
_NON_WHITESPACE = re.compile(r"\S+")


def _is_luhn_valid(number: str) -> bool:
    digits = [int(digit) for digit in reversed(number) if digit.isdigit()]
    return (sum(digits[::2]) + sum(sum(divmod(2 * digit, 10)) for digit in digits[1::2])) % 10 == 0


def _mask_number(match: re.Match[str]) -> str:
    number = match[0]
    if (
        _PHONE.fullmatch(number)
        or _CHINESE_ID.fullmatch(number)
        or (_CARD.fullmatch(number) and _is_luhn_valid(number))
    ):
        return "***" + number[-2:]
    return (
        _NON_WHITESPACE.sub(_mask_number, number) if " " in number else number
    )  # may be several space-separated numbers


def mask_text(text: str) -> str:
    if "@" in text:
        text = _EMAIL.sub(lambda match: match[0][0] + "***@", text)
    return _NUMBER.sub(_mask_number, text)


def mask_data(value: Any, limit: int) -> Any:
    """Mask the strings in the JSON-compatible `value`, and truncate each to `limit` characters."""
    if isinstance(value, str):
        if len(value) <= limit:
            return mask_text(value)
        # Scan beyond `limit`, so that a match that crosses the truncation point is still masked.
        return truncate(mask_text(value[: limit + 80])[:limit].ljust(limit) + value[limit:], limit)
    if isinstance(value, dict):
        return {mask_text(key): mask_data(item, limit) for key, item in value.items()}
    if isinstance(value, list):
        return [mask_data(item, limit) for item in value]
    if isinstance(value, int) and 10**9 < value < 10**19 and (masked := mask_text(str(value))) != str(value):
        return masked
    return value
