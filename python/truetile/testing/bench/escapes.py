"""Names come from saved files, and have to stay text in whatever shows them."""

import re
from urllib.parse import quote

# Control characters, the other line breaks, and what UTF-8 or XML cannot hold.
_INVISIBLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")
# An underscore inside a word, as in mxfp8_e5m2, marks nothing.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])")
_FORMULA_STARTS = ("=", "+", "-", "@")


def visible(text: str) -> str:
    """On one line, with nothing that a terminal would obey."""
    return _INVISIBLE.sub(lambda found: ascii(found[0])[1:-1], text)


def for_markdown(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", visible(text))


def for_spreadsheet(cell: object) -> object:
    """A leading apostrophe keeps a spreadsheet from evaluating text."""
    if not isinstance(cell, str):
        return cell
    text = visible(cell)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def for_file_name(text: str) -> str:
    """Different names stay different, none leaves its folder, and any locale can spell them."""
    return quote(text, safe="", errors="surrogatepass")
