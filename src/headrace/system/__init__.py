"""What headrace needs from the operating system."""

from headrace.errors import HeadraceError

try:
    import fcntl  # noqa: F401
except ImportError:
    raise HeadraceError(
        "headrace runs on Linux and macOS, since it needs POSIX file locks and processes. On Windows, use WSL."
    ) from None
