"""Normalization of metric names, and suggestions for misspelled ones."""

import difflib
import re
from collections.abc import Collection

_MAX_ACRONYM_LENGTH = 5
_SEPARATORS = "-_ \N{EN DASH}"


def get_name_stem(name: str) -> str:
    """Return `name` in lower case, without separators and without a final word "index" or "score"."""
    return re.sub(f"[{_SEPARATORS}]((index|score)$)?", "", name.lower())


def find_similar_names(name: str, known_names: Collection[str]) -> list[str]:
    """Return the `known_names` of which `name` may be a misspelling.

    Acronyms that differ by one letter are usually unrelated, like "bic" and "bi". An acronym is therefore
    suggested only if `name` repeats one of its letters, or lacks the final "i" or "s" of index or score.
    """
    variants = dict.fromkeys([re.sub(r"(.)\1", r"\1", name), f"{name}i", f"{name}s"])
    words = [x for x in known_names if len(x) > _MAX_ACRONYM_LENGTH]
    if acronyms := [x for x in variants if x in known_names]:
        return acronyms
    if len(name) <= _MAX_ACRONYM_LENGTH:
        return difflib.get_close_matches(name, words, cutoff=0.85)
    overlapping = [x for x in words if name in x or x in name]
    return overlapping[:3] or difflib.get_close_matches(name, words, cutoff=0.75)
