"""Errors that a user can fix. Each message names the cause and the fix."""


class AttncacheError(Exception):
    """A problem with the user's input or files, printed without a traceback."""


class BrokenImageError(AttncacheError):
    """An image that is missing, cannot be decoded or contradicts its annotation."""


class StorageError(AttncacheError):
    """Storage that is unreachable, full or timed out."""


class CacheError(AttncacheError):
    """A cache that is incomplete, corrupt or built with other settings."""


class CorruptShardError(CacheError):
    """A shard that exists but fails validation."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.name, self.reason = name, reason

    def __str__(self) -> str:
        return f"Shard {self.name} is corrupt: {self.reason}. Run `attncache cache repair`."


class Interrupted(AttncacheError):
    """A run that received a stop request, and has saved its state."""

    STATUS = 75
    """The command's exit status: `EX_TEMPFAIL`, which means "try again"."""


class NewerFormatError(AttncacheError):
    """A file that a later version of attncache wrote."""


def check_format_version(path: object, version: object, max_version: int) -> None:
    """Raise unless `version`, read from `path`, is an integer from 1 to `max_version`."""
    if version not in range(1, max_version + 1):
        raise NewerFormatError(
            f"{path} has format version {version}, expected 1 to {max_version}. Upgrade attncache."
        )


def summarize_error(error: Exception) -> str:
    """Return the first line of `error`, without a final period, to embed in another message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300].rstrip(". ")
