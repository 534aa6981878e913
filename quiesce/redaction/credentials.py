"""Credential detection patterns.

Each rule has literal triggers, so that ordinary text costs a few substring searches and no regex. A secret is
the `s` group of a match. Lookbehinds and bounds keep every pattern linear.
"""

import re
from collections.abc import Iterator

PLACEHOLDER = re.compile(r"\[\[secret:[0-9a-f]{8}\]\]")

type _Rule = tuple[tuple[str, ...], re.Pattern[str]]


# A word boundary, or the end of an escape sequence such as an escaped newline or an ANSI colour code.
_TOKEN_BOUNDARY = r"(?:(?<![\w-])|(?<=\\[nrt])|(?<=[\[;]\dm)|(?<=[\[;]\d\dm)|(?<=%3D|%20|%0A))"


def _create_token_rule(prefixes: str, suffix_pattern: str) -> _Rule:
    triggers = tuple(prefixes.split())
    return triggers, re.compile(
        rf"{_TOKEN_BOUNDARY}(?P<s>(?:{'|'.join(map(re.escape, triggers))}){suffix_pattern})", re.ASCII
    )


_PEM_HEADER = r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,6}-----"

# Tokens with an issuer-specific prefix. Triggers are case-sensitive.
_TOKEN_RULES: list[_Rule] = [
    _create_token_rule("sk-", r"(?=[\w-]{0,60}[0-9A-Z])[\w-]{20,}"),
    _create_token_rule("sk_live_ sk_test_ rk_live_ rk_test_ whsec_ gsk_ github_pat_ lsv2_", r"\w{16,}"),
    _create_token_rule("ghp_ gho_ ghu_ ghs_ ghr_ hf_ npm_", r"[A-Za-z0-9]{30,}"),
    _create_token_rule("glpat- xoxb- xoxp- xoxa- xapp- tvly- pypi-AgE ya29.", r"(?=[\w-]{0,60}[0-9A-Z])[\w-]{16,}"),
    _create_token_rule("AKIA ASIA", r"[0-9A-Z]{16}\b"),
    _create_token_rule("AIza", r"[\w-]{30,}"),
    _create_token_rule("LTAI", r"[A-Za-z0-9]{12,20}\b"),
    _create_token_rule("SG.", r"[\w-]{16,64}\.[\w-]{16,}"),
    _create_token_rule("eyJ", r"[\w-]{8,}+\.eyJ[\w-]{4,}+\.[\w-]{8,}"),
    (("-----BEGIN",), re.compile(rf"(?P<s>{_PEM_HEADER}(?:[^-]|-(?!----))*+(?:-----END [A-Z ]{{0,40}}-----)?)")),
]
_PREFIXES = [prefix for prefixes, _ in _TOKEN_RULES for prefix in prefixes]
_ANY_PREFIX = re.compile("|".join(map(re.escape, _PREFIXES)))
_PARTIAL_PREFIX = "|".join({re.escape(prefix[:length]) for prefix in _PREFIXES for length in range(1, len(prefix))})
_TOKEN_START = re.compile(rf"{_ANY_PREFIX.pattern}|{_TOKEN_BOUNDARY}(?:{_PARTIAL_PREFIX})\Z", re.ASCII)

_PASSWORD_NAME = r"pass(?:word|wd|phrase)|密码|口令"
_KEY_NAME = (
    r"secret(?:[_-]?(?:access[_-]?)?key)?|(?:api|access|private|app|auth|account)[_ -]?key|密钥|令牌"
    r"|(?<!page.)(?<!page)(?<!next.)(?<!next)(?<!sync.)(?<!sync)(?<!continuation.)(?<!continuation)"
    r"(?<!client.)(?<!client)token"
)
_ASSIGNMENT = r"""\\?["'`]?[ \t]{0,40}+(?:=>|[:=：]|\bis\b:?|是|为)[ \t]{0,40}+"""
# Excludes code and templates: `os.environ[...]`, `get_key()`, `${KEY}`, `<your key>`.
_QUOTED_VALUE = r"""\\?["'`](?P<s>(?![$<{%*\[])[^\s"'`\\]{6,512})\\?["'`]"""
_VALUE_CHARACTER = r"[\w!#$%*+/=?@^~.-]"
_UNQUOTED_VALUE = rf"(?P<s>(?![$%*])(?={_VALUE_CHARACTER}{{0,64}}[0-9!@#]){_VALUE_CHARACTER}{{MIN,512}}+)(?![(\[])"
_VALUE_UNTIL_SPACE = r"(?![$<{%*\[-])[^\s\"'`\\]{6,512}+"
_PLAIN_WORD = re.compile("[A-Za-z][a-z]{0,11}")
_NAME_TRIGGERS = ("pass", "secret", "key", "token", "密码", "口令", "密钥", "令牌")
_MAX_NAME_LENGTH = 20
_SECRET_NAME = re.compile(rf"(?:{_PASSWORD_NAME}|{_KEY_NAME}|authorization|^(?:set-)?cookie)$", re.I)


def _create_context_rule(triggers: tuple[str, ...], pattern: str) -> _Rule:
    """Compile a context rule. A name-based rule matches from up to `_MAX_NAME_LENGTH` characters before the name."""
    prefix_pattern = rf"(?s:.{{0,{_MAX_NAME_LENGTH}}}?)" if triggers is _NAME_TRIGGERS else ""
    return triggers, re.compile(prefix_pattern + pattern, re.I | re.ASCII)


# Values identified by their surrounding text. Triggers are matched against the lowercased text.
_CONTEXT_RULES: list[_Rule] = [
    _create_context_rule(
        ("bearer ", "authorization"),
        r"(?:bearer|authorization\W{1,6}\w{1,12}) (?P<s>(?=\S{0,64}[0-9=])[\w.~+/=-]{12,})",
    ),
    _create_context_rule(("://",), r"://[^\s/:@]{0,128}:(?P<s>(?![$<{*\[])[^\s/@\"']{3,256})@"),
    _create_context_rule(
        ("sig", "key="),
        r"[?&;](?:sig|(?:x-amz-|x-goog-|x-oss-)?signature|key(?!=[^&\s]{0,200}\.\w{2,4}\b))=(?P<s>[\w%.~+/=-]{16,})",
    ),
    _create_context_rule(("hooks.slack.com",), r"hooks\.slack\.com/services/(?P<s>[\w/]{20,})"),
    _create_context_rule(_NAME_TRIGGERS, rf"(?:{_PASSWORD_NAME}|{_KEY_NAME}){_ASSIGNMENT}{_QUOTED_VALUE}"),
    _create_context_rule(_NAME_TRIGGERS, rf"(?:{_PASSWORD_NAME}){_ASSIGNMENT}{_UNQUOTED_VALUE.replace('MIN', '6')}"),
    _create_context_rule(_NAME_TRIGGERS, rf"(?:{_KEY_NAME}){_ASSIGNMENT}{_UNQUOTED_VALUE.replace('MIN', '12')}"),
    # In a .env file or after a flag, a value needs no digit to be a secret, and extends to the next whitespace.
    _create_context_rule(
        _NAME_TRIGGERS, rf"(?:{_PASSWORD_NAME}|{_KEY_NAME})=(?P<s>[a-z][a-z0-9-]{{7,256}}+)(?=\r?$|\r?\n)"
    ),
    _create_context_rule(
        _NAME_TRIGGERS, rf"(?-i:PASSWORD|SECRET|_KEY|TOKEN)=(?<![?&]TOKEN=)(?P<s>{_VALUE_UNTIL_SPACE})(?=\r?$|\s)"
    ),
    _create_context_rule(
        ("--",),
        rf"""--(?=\w)[\w-]{{0,20}}?(?:{_PASSWORD_NAME}|{_KEY_NAME})"""
        rf"""(?:=|["'],? ["']| ["']?(?=\S{{0,64}}\d))(?P<s>{_VALUE_UNTIL_SPACE})""",
    ),
    _create_context_rule(("</",), rf"(?:{_PASSWORD_NAME}|{_KEY_NAME})>(?P<s>(?![$\[{{])[^\s<]{{6,512}}+)</"),
    _create_context_rule(
        ("cookie",), r"cookie\W{0,2}: ?\W?(?P<s>[\w.-]{1,64}=[^\s\"']{8,2000}+(?: [\w.-]{1,64}=[^\s\"']{1,2000}+)*+)"
    ),
    # A name/value pair, such as a header or a container's environment variable.
    _create_context_rule(
        _NAME_TRIGGERS,
        rf"""(?:{_PASSWORD_NAME}|{_KEY_NAME})["']?,?\s{{1,40}}["']?value["']?: ?["']?(?P<s>{_VALUE_UNTIL_SPACE})""",
    ),
]


_NAME_VALUE_PATTERN = re.compile(
    r"""(?:pass(?:word|wd|phrase)|secret|key|token|密码|口令|密钥|令牌)(?=[\\"'`,\s]{0,50}+(?:[:=：>是为]|is\b|value))""",
    re.I | re.ASCII,
)


def _find_name_offsets(text: str) -> list[int]:
    """Return the offsets at which to try name-based rules, which are too slow to run over all of a long `text`."""
    starts, previous_end = [], 0
    for match in _NAME_VALUE_PATTERN.finditer(text):
        starts.append(max(previous_end, match.start() - _MAX_NAME_LENGTH))
        previous_end = match.end()
    return starts


def _match_rules(rules: list[_Rule], text: str, trigger_text: str) -> Iterator[tuple[int, int]]:
    name_offsets: list[int] | None = None
    for triggers, pattern in rules:
        if triggers is _NAME_TRIGGERS:
            if name_offsets is None:
                name_offsets = _find_name_offsets(text) if any(map(trigger_text.__contains__, triggers)) else []
            yield from (match.span("s") for start in name_offsets if (match := pattern.match(text, start)))
        elif any(map(trigger_text.__contains__, triggers)):
            yield from (match.span("s") for match in pattern.finditer(text))


def find_credentials(text: str, *, context: bool = True) -> list[tuple[int, int]]:
    """Return the spans of credentials in `text`. If `context` is false, match only tokens with a known format."""
    if len(text) < 8:
        return []
    spans = list(_match_rules(_TOKEN_RULES, text, text)) if len(text) > 100 or _ANY_PREFIX.search(text) else []
    if context:
        spans += [
            (start, start + len(text[start:end].rstrip(".")))
            for start, end in _match_rules(_CONTEXT_RULES, text, text.lower())
        ]
    return [(start, end) for start, end in spans if end - start >= 3 and "[[secret:" not in text[start:end]]


def may_start_token(word: str) -> bool:
    """Return whether the partially streamed `word` contains a token prefix, or ends with the start of one."""
    return _TOKEN_START.search(word) is not None


def is_plain_word(value: str) -> bool:
    """Return whether `value` is an ordinary word, such as `postgres`, which is a secret only in a secret's context."""
    return _PLAIN_WORD.fullmatch(value) is not None


def is_secret_name(name: object) -> bool:
    """Return whether the field `name`, such as `api_key`, indicates a secret value."""
    return isinstance(name, str) and len(name) < 80 and _SECRET_NAME.search(name) is not None and " " not in name


def may_be_secret(value: str) -> bool:
    """Return whether `value`, in a field with a secret name, may be a secret. A sentence is treated as a message."""
    return len(value) >= 6 and "[[secret:" not in value and not (value.count(" ") > 2 and value.endswith("."))
