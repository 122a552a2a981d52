"""What a phrase says about position, which decides how its image may be augmented.

People run words together ("leftmost", "farleft", "guyonright"), so whole words miss too much.
Few English words hold "left" or "right" by accident, and those are listed. Many hold "top", so
there the compounds are listed.
"""

from __future__ import annotations

import re
import unicodedata

_WORD = re.compile(r"[^\W\d_]+")
_SIDE = re.compile("left|right", re.IGNORECASE)
_NOT_A_SIDE = re.compile(
    r"(b|f|af+|w|sp|al|all|up|out|down|copy|forth|birth|playw)right"
    r"|right(eous|ful|ly)|cleft|left(over|ist)",
    re.IGNORECASE,
)
_HEIGHT = re.compile(
    r"bottom(?!less)|middle"
    r"|^(at|on|in|the|very|far|mid|cent(er|re))*top(most|row|mid|cent(er|re)|corner|one|of)*$",
    re.IGNORECASE,
)


def is_empty(phrase: str) -> bool:
    """Return whether there is nothing but spaces and invisible characters."""
    return all(unicodedata.category(character)[0] in "CZ" for character in phrase)


def names_a_position(phrase: str) -> bool:
    """Return whether a crop could make the phrase untrue."""
    return any(_names_a_side(word) or _HEIGHT.search(word) for word in _WORD.findall(phrase))


def mirror(phrase: str) -> str:
    """Return the phrase for the mirrored image."""
    return _WORD.sub(_mirror_word, phrase)


def _mirror_word(match: re.Match[str]) -> str:
    word = match[0]
    return _SIDE.sub(_opposite, word) if _names_a_side(word) else word


def _names_a_side(word: str) -> bool:
    return bool(_SIDE.search(word)) and not _NOT_A_SIDE.match(word)


def _opposite(side: re.Match[str]) -> str:
    other = "right" if side[0].lower() == "left" else "left"
    if side[0].isupper():
        return other.upper()
    if side[0].istitle():
        return other.title()
    return other
