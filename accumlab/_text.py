"""Format numbers and tables as text and HTML."""

import html
import re
from collections import Counter
from collections.abc import Sequence

ROUNDS_TO_1000 = 999.5  # from here on, three significant figures would print as 1e+03


def format_bytes(size: float) -> str:
    """Return a size in decimal units, with three significant figures: `1.25 MB`."""
    if abs(size) < ROUNDS_TO_1000:
        return plural(round(size), "byte")
    for unit in ("kB", "MB", "GB"):
        size /= 1000
        if abs(size) < ROUNDS_TO_1000:
            return f"{size:.3g} {unit}"
    return f"{size / 1000:.3g} TB"


def format_seconds(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < ROUNDS_TO_1000 / 1000 else f"{seconds:.2f} s"


def format_error(error: float) -> str:
    return f"{error:.0e}" if 0 < error < 1e-3 else f"{error:.3g}"


def format_numbers(numbers: Sequence[float], most: int = 8) -> str:
    shown = [f"{round(number, 4) + 0:.3g}" for number in numbers[:most]]
    return ", ".join(shown) + (", …" if len(numbers) > most else "")


def told_apart(one: float, other: float) -> tuple[str, str]:
    """Format two unequal numbers with enough digits to show that they differ."""
    digits = next(digits for digits in range(3, 18) if f"{one:.{digits}g}" != f"{other:.{digits}g}")
    return f"{one:.{digits}g}", f"{other:.{digits}g}"


def shorten(text: str, width: int) -> str:
    text = " ".join(text.split())
    return text if len(text) <= width else text[: width - 1] + "…"


def shorten_left(name: str, width: int) -> str:
    """Cut a dotted name from the left, because such names differ at their ends."""
    if len(name) <= width:
        return name
    end = name[-width:]
    return "…" + (end.partition(".")[2] or end[1:])  # from the start of a part, if there is one


def plural(number: int, noun: str) -> str:
    ending = "" if number == 1 else "es" if noun.endswith(("ch", "ss")) else "s"
    return f"{number:,} {noun}{ending}"


def numbered(name: str, taken: Counter[str]) -> str:
    """Make a name unique: `w` the first time, then `w (2)`. A dotted name becomes `model (2).weight`."""
    taken[name] += 1
    first, dot, rest = name.partition(".")
    return name if taken[name] == 1 else f"{first} ({taken[name]}){dot}{rest}"


def joined(words: Sequence[str], last: str = " and ") -> str:
    """Return the words as "a, b and c"."""
    return last.join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def listed(names: Sequence[str], most: int = 3) -> str:
    """Return the names as "`a`, `b` and 5 more"."""
    shown = [f"`{name}`" for name in names[:most]]
    if len(names) > most:
        shown.append(f"{len(names) - most} more")
    return joined(shown)


def with_code(text: str) -> str:
    """Return the text as HTML, with anything between backticks marked as code."""
    return re.sub("`(.+?)`", r"<code>\1</code>", html.escape(text))


def tinted_box(colour: str, *lines: str) -> str:
    """Put a box around lines of HTML. A see-through tint suits light and dark themes alike."""
    style = f"border-left:4px solid {colour};background:{colour}1A;padding:6px 12px;margin:6px 0;line-height:1.5"
    return f'<div class="tex2jax_ignore" style="{style}">{"<br>".join(lines)}</div>'


def image_tag(mime: str, base64: str, alt: str) -> str:
    return f'<img alt="{html.escape(alt)}" style="max-width:100%" src="data:{mime};base64,{base64}">'


def text_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * width for width in widths]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in (header, rule, *rows))


def html_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    # A wide table gets smaller type and may break words, so that it fits a narrow window.
    style = "text-align:left" + ";font-size:11px;padding:4px 3px;word-break:break-word" * (len(header) > 5)

    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f'<{tag} style="{style}">{html.escape(c)}</{tag}>' for c in cells) + "</tr>"

    return f"<table><thead>{line('th', header)}</thead><tbody>{''.join(line('td', r) for r in rows)}</tbody></table>"
