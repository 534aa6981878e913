"""Pattern-based detection of superseded facts, for models too small to compare them. Without a match, both are kept."""

import re

_SUBJECT = r"I(?: have|['’]ve| just| recently)?"
_SUFFIX = r"(?: any ?more| now|了)?\W*$"
# Pairs of patterns: the new fact, and the old fact that it replaces. IT is a placeholder for the first group.
_REPLACEMENT_PATTERNS = [
    (rf"{_SUBJECT} (?:moved|switched|changed)(?: jobs)? from (.+?) to ", r"I\b.* (?:at|for|in|use|to) IT\W*$"),
    (rf"{_SUBJECT} moved to (?-i:[A-Z])", rf"(?:I live in|{_SUBJECT} moved to) (?-i:[A-Z])"),
    (rf"I (?:dislike|hate) (.+?){_SUFFIX}", r"I (?:like|love) IT\W*$"),
    (rf"I (?:no longer|don['’]t|do not) (.+?){_SUFFIX}", r"I IT\W*$"),
    (
        rf"{_SUBJECT} (?:sold|left) (?:my |the )?(\w+)(?:\W*$| and )",
        r"I (?:drive|have|own|work at|work for) (?:an? )?IT\W*$",
    ),
    (r"我(?:已经|最近|刚)?搬家?[到去]", r"我(?:现在)?(?:住在|搬[到去])"),
    (rf"我(?:现在)?不再?(.+?){_SUFFIX}", r"我IT\W*$"),
    (r"我从(.+?)(?:跳槽|换|离职|搬)", r"我(?:住?在)IT"),
]


def matches_replacement_pattern(new: str, old: str) -> bool:
    for new_pattern, old_pattern in _REPLACEMENT_PATTERNS:
        if match := re.match(new_pattern, new, re.I):
            pattern = old_pattern.replace("IT", re.escape(match[1])) if match.groups() else old_pattern
            if re.match(pattern, old, re.I):
                return True
    return False
