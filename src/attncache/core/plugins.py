"""Teachers that other installed packages register through an entry point."""

from importlib.metadata import EntryPoint, entry_points

TEACHER_GROUP = "attncache.teachers"


def find_teacher_plugins() -> dict[str, EntryPoint]:
    """Return the entry points by teacher kind. Recipes and caches can never name a module."""
    return {point.name: point for point in entry_points(group=TEACHER_GROUP)}
