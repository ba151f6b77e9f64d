"""The two plain errors, which the command line turns into exit codes, and how anything else is told."""

import contextlib
import os
import sys
from pathlib import Path
from typing import NoReturn


class BadInput(ValueError):
    """Its message names the cause and the cure: exit code 2."""


class RunError(Exception):
    """A failure whose message says it all: exit code 1, no traceback."""


def refuse(message: str) -> NoReturn:
    raise BadInput(message)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def require_memory(size: float, what: str, cure: str) -> None:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with contextlib.suppress(OSError):  # Slurm and containers set a lower limit on a control group
        group = Path("/sys/fs/cgroup", Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip())
        limits = [path.read_text() for part in [group, *group.parents] if (path := part / "memory.max").exists()]
        memory = min([memory, *(int(limit) for limit in limits if limit.strip().isdigit())])
    if size > memory:
        refuse(f"{what} needs {size / 1e9:,.1f} GB, and this process may have {memory / 1e9:,.1f} GB: {cure}.")


def tell(text: str) -> None:
    """Notes and warnings stay out of standard output, which --json keeps for the certificate."""
    print(text, file=sys.stderr)
