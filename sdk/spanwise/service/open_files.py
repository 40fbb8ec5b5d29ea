"""The process's limit of open files, which is often too low for `max_runs`."""

import sys
from contextlib import suppress

# A run has its client's and its model's connections, and on a DiskStore its locks and the files of a write.
# A follower has a connection too.
_FILES_PER_RUN = 8
_FILES_FOR_THE_REST = 1024


def make_room_for(max_runs: int) -> None:
    """Raise the soft limit to what these runs need, as far as the hard limit allows."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max_runs * _FILES_PER_RUN + _FILES_FOR_THE_REST
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        # macOS has a ceiling of its own below the hard limit.
        with suppress(ValueError, OverflowError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (int(wanted), hard))
