"""How a command ends."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

from .text import printable

PASSED, FAILED, REFUSED, INTERRUPTED = 0, 1, 2, 130


class Refusal(Exception):
    """The input or the host is not one that the harness will vouch for. The message says what would work."""


def exit_status(command: Callable[[], int]) -> int:
    try:
        return command()
    except BrokenPipeError:  # as in `ssd-qualify routes | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return REFUSED
    except (Refusal, OSError) as error:
        print(f"ssd-qualify: {printable(str(error))}", file=sys.stderr)
        return REFUSED
    except ModuleNotFoundError as error:
        print(f"ssd-qualify: this command needs the package {error.name}; see `ssd-qualify doctor`", file=sys.stderr)
        return REFUSED
    except KeyboardInterrupt:
        print("ssd-qualify: interrupted", file=sys.stderr)
        return INTERRUPTED
