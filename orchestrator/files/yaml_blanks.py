"""Makes plain the tabs and pasted spaces in a YAML text, which the parser refuses or takes for letters.

Those inside a value belong to it, and stay. The library's own scanner says where the values are.
"""

from __future__ import annotations

import bisect
import re

from ruamel.yaml import YAML
from ruamel.yaml.tokens import ScalarToken

from fabriclab.orchestrator.files.text import PASTED_SPACES

# The first group is indentation, where nobody can tell how wide a tab was meant to be.
_BLANK = re.compile(rf"(?m)(^ *\t[ \t]*+(?=[^#\n]))|[\t{''.join(PASTED_SPACES)}]")


def with_plain_blanks(text: str) -> str:
    """Every line keeps its number. This may raise the scanner's errors."""
    plain = _BLANK.sub(_plain_form, text)
    if plain == text:
        return text
    values = [token for token in YAML(typ="safe", pure=True).scan(plain) if isinstance(token, ScalarToken)]
    starts = [token.start_mark.index for token in values]
    # How many characters shorter the plain text is than the original, up to the present blank.
    removed = 0

    def outside_values(blank: re.Match[str]) -> str:
        nonlocal removed
        replacement = _plain_form(blank)
        index = blank.start() - removed
        removed += len(blank[0]) - len(replacement)
        last = bisect.bisect_left(starts, index) - 1
        is_inside_a_value = last >= 0 and index < values[last].end_mark.index
        if is_inside_a_value and _keeps(values[last], replacement):
            return blank[0]
        return replacement

    return _BLANK.sub(outside_values, text)


def _plain_form(blank: re.Match[str]) -> str:
    return blank[1] or PASTED_SPACES.get(blank[0], " ")


def _keeps(value: ScalarToken, replacement: str) -> bool:
    """Without quotes, a value keeps neither a space of no width nor the indentation of its later lines."""
    if not value.plain:
        return True
    return bool(replacement) and value.start_mark.line == value.end_mark.line
