"""What the fake's services share: a clock, errors, pages and the language of filters."""

import operator
import re
import time
from datetime import UTC, datetime

from tests.engines.faults import Refusal

_COMPARISONS = {
    "=": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    ">=": operator.ge,
    "<": operator.lt,
    "<=": operator.le,
    ":": lambda have, want: want == "*" or want in have,
}


class Clock:
    """Google's. Tests skip it forward rather than wait."""

    def __init__(self):
        self.ahead = 0.0

    def now(self):
        return time.time() + self.ahead

    def skip(self, seconds):
        self.ahead += seconds


def stamp(moment):
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%S.%f000Z")


def require(condition, message):
    if not condition:
        raise Refusal(400, "INVALID_ARGUMENT", message)


def check_labels(labels):
    for name, value in labels.items():
        require(re.fullmatch(r"[a-z][a-z0-9_-]{0,62}", name), f"Invalid label key: {name}")
        require(re.fullmatch(r"[a-z0-9_-]{0,63}", value), f"Invalid label value: {value}")


def page_of(name, items, query, most):
    start = int(query.get("pageToken") or 0)
    end = start + min(int(query.get("pageSize") or 50), most)
    page = {name: items[start:end], "nextPageToken": str(end) if end < len(items) else None}
    return {key: value for key, value in page.items() if value}


def parse_filter(text):
    """A test of a flat mapping of fields. As at Google, OR binds more tightly than AND."""
    words = re.findall(r'"[^"]*"|[<>!]=|[=<>:()*]|[\w.]+|\S', text)[::-1]

    def joined(keyword, combine, part):
        parts = [part()]
        while words and words[-1] == keyword:
            words.pop()
            parts.append(part())
        return parts[0] if len(parts) == 1 else lambda item: combine(p(item) for p in parts)

    def bracketed(inner):
        words.pop()
        test = inner()
        require(words and words.pop() == ")", f"Unparseable filter: {text}")
        return test

    def expression():
        return joined("AND", all, lambda: joined("OR", any, term))

    def term():
        if words[-1] == "(":
            return bracketed(expression)
        name, sign = words.pop(), words.pop()
        require(sign in _COMPARISONS, f"Unparseable filter: {text}")

        def value():
            want = words.pop().strip('"')
            want = datetime.fromisoformat(want).timestamp() if "imestamp" in name else want
            return lambda item: name in item and _COMPARISONS[sign](item[name], want)

        return bracketed(lambda: joined("OR", any, value)) if words[-1] == "(" else value()

    test = expression() if words else lambda _: True
    require(not words, f"Unparseable filter: {text}")
    return test
