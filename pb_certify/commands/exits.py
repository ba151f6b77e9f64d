"""The one place where an error becomes a message and an exit code."""

import contextlib
import re
import traceback
from collections.abc import Iterator
from typing import NoReturn

from pb_certify.errors import BadInput, RunError, tell


def leave(code: int, message: str) -> NoReturn:
    tell(f"error: {message}")
    raise SystemExit(code) from None


@contextlib.contextmanager
def exit_codes() -> Iterator[None]:
    """Round a command's work, once its words are parsed."""
    try:
        yield
    except BadInput as error:
        leave(2, "\n".join([str(error), *getattr(error, "__notes__", ())]))
    except RunError as error:
        leave(1, f"{str(error).rstrip().rstrip('.')}.")
    except SystemExit as error:  # the user's code asked for it, and a 0 would pass for success
        place = traceback.extract_tb(error.__traceback__)[-1]
        said = f": {error.code}" if isinstance(error.code, str) else "."
        leave(1, f"line {place.lineno} of {place.filename} called exit() before the work was done{said}")
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search("out of memory|can't allocate memory", str(error)):
            raise
        leave(1, "out of memory: lower the number of workers or episodes, or keep a random sample of the file.")
