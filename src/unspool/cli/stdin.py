"""Standard input as a prompt."""

import os
import stat
import sys

from unspool._utils import files
from unspool.errors import InputError


def read() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        raise InputError("No text was given. Pass it as an argument, pipe it in, or use --input.")
    return files.decode(files.read_all(sys.stdin.buffer, "Standard input"), "Standard input")


def has_unread_data() -> bool:
    """Whether a file or a pipe holds text. It neither waits nor takes any."""
    try:
        number = sys.stdin.fileno()
        status = os.fstat(number)
        if stat.S_ISREG(status.st_mode):
            return status.st_size > os.lseek(number, 0, os.SEEK_CUR)
        import fcntl
        import termios

        return not os.isatty(number) and any(fcntl.ioctl(number, termios.FIONREAD, bytes(4)))
    except (AttributeError, ImportError, OSError, ValueError):  # it is closed, or cannot be asked
        return False
