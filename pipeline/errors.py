"""How a command ends when something that its user can mend goes wrong: one message, no traceback."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """The message names the cause and the remedy."""


@contextmanager
def short_errors() -> Iterator[None]:
    """Decorates each script's `main`. Any other exception is our bug, and keeps its traceback."""
    try:
        yield
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("\ninterrupted", file=sys.stderr)
        sys.exit(130)


def at_least(minimum: float, **options: float | None) -> None:
    """Check numeric command-line options. None stands for an option that was not given."""
    for name, value in options.items():
        if value is not None and not minimum <= value < float("inf"):
            raise UserError(f"--{name.replace('_', '-')} must be a number of at least {minimum}, not {value}.")
