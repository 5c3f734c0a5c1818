"""Keep text as text in a CSV file that a spreadsheet may open, by marking it with a leading apostrophe."""

import re

_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_CONVERTED = re.compile(
    r"\s*[-=+@].*|[\t\r].*"  # a formula
    r"|\s*(?:true|false)\s*"
    rf"|(?=.*\d)(?>{_MONTH}|[ap]m|[\d\s.,:/%()$€£+\-etz])+",  # a number, a date or a time
    re.IGNORECASE | re.DOTALL,
)


def as_text_cell(text: str) -> str:
    """Put an apostrophe before a text that a spreadsheet would take for a formula, a number, a date or a time."""
    # Such a text with apostrophes of its own gets one more, so that `from_cell` restores it.
    return f"'{text}" if _CONVERTED.fullmatch(text.lstrip("'")) else text


def from_cell(text: str) -> str:
    """Undo `as_text_cell`. An apostrophe before any other text belongs to it, as in `'red' block`."""
    return text[1:] if text.startswith("'") and _CONVERTED.fullmatch(text.lstrip("'")) else text
