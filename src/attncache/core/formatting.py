"""Formatting helpers for messages."""


def format_count(count: int, noun: str, plural: str | None = None) -> str:
    """Format `count` and `noun`, as in "1,200 images". `plural` overrides the suffix s."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
