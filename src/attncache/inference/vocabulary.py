"""Prompt words for user-defined classes. Benchmarks use their published names instead."""

from attncache.data.labelled.classes import Classes, get_builtin_classes

_GARMENTS = ("shirt", "jeans", "dress", "sweater", "skirt", "jacket")
COMMON_SYNONYMS = {"person": tuple(f"person in {garment}" for garment in _GARMENTS)}
"""Additional prompts for names that CLIP matches poorly."""
EXTRA_BACKGROUND_WORDS = (
    *("ground", "water", "leaves", "snow", "rock", "furniture", "cloth", "branch"),
    *("plain background", "backdrop", "blank wall", "blur"),
)
"""Common background content, in addition to the VOC benchmark's background words."""


def is_bare_background(words: tuple[str, ...]) -> bool:
    return len(words) == 1 and words[0].casefold() == "background"


def expand_class_synonyms(classes: Classes, background_words: bool) -> Classes:
    """Add default synonyms to those of `classes` that have none.

    If `background_words`, "background" is replaced by common background content. No class gains a
    word that the user assigned to another class, in the singular or the plural.
    """
    user_words = {form for words in classes for word in words for form in _get_forms(word)}
    prompts = []
    for words in classes:
        if is_bare_background(words) and background_words:
            voc_words = [word for (word,) in get_builtin_classes("voc-background")]
            defaults = [*voc_words, *EXTRA_BACKGROUND_WORDS]
            unused = tuple(word for word in defaults if user_words.isdisjoint(_get_forms(word)))
            prompts.append(unused or words)
        elif len(words) == 1:
            synonyms = COMMON_SYNONYMS.get(words[0].casefold(), ())
            prompts.append((*words, *(word for word in synonyms if word not in user_words)))
        else:
            prompts.append(words)
    return prompts


def _get_forms(word: str) -> set[str]:
    """Return `word` and its possible plurals, case-folded."""
    word = word.casefold()
    return {word, word + "s", word + "es", word.removesuffix("f") + "ves"}
