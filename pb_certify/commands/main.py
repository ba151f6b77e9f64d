"""certify.py and improve_offline.py as whole processes."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Callable
from dataclasses import make_dataclass
from typing import Any, NoReturn

import tyro

from pb_certify.commands.exits import TYPED, drop_output
from pb_certify.commands.subcommands import Command, Export, Improve, Logs, Policy, Returns, Signoff, Upgrade, Verify
from pb_certify.errors import tell

COMMANDS: dict[str, type[Command]] = dict(
    policy=Policy, returns=Returns, logs=Logs, signoff=Signoff, export=Export, verify=Verify, upgrade=Upgrade
)
ABOUT = "Lower bounds on a policy's return, and verdicts that rest on them. Each command has its own --help."


def Args(subject: str, *arguments: Any, **flags: Any) -> Command:
    """A command of certify.py, for `main`, as in `Args("policy", "runs/mine", episodes=200)`."""
    return COMMANDS[subject](*arguments, **flags)


def certify(words: list[str]) -> int:
    """Only the command that is named has its flags built, which keeps the start quick."""
    if not words or words[0] not in COMMANDS:  # tyro then prints the list of commands, or what is wrong, and leaves
        summaries = {name: str(command.__doc__).splitlines()[0] for name, command in COMMANDS.items()}
        listed: Any = {name: make_dataclass(name, [], namespace={"__doc__": text}) for name, text in summaries.items()}
        tyro.extras.subcommand_cli_from_dict(listed, prog="certify.py", description=ABOUT, args=words[:1])
    return COMMANDS[words[0]].cli(words[1:])


def interrupt(number: int, frame: Any) -> NoReturn:
    """As Ctrl-C does, so that drafts and copies of the user's files are removed on the way out."""
    raise KeyboardInterrupt(number)


def reserve_stdout() -> None:
    """Keep standard output for `sys.stdout` alone. What C libraries and child processes write goes to stderr."""
    sys.stdout.flush()
    own = os.dup(1)
    os.dup2(2, 1)
    sys.stdout = open(own, "w", buffering=1, encoding=sys.stdout.encoding, errors="backslashreplace")  # noqa: SIM115


def leave_with(command: Callable[[list[str]], int]) -> NoReturn:
    """Run a command as the whole of this process, and leave with its exit code."""
    if sys.stdout is sys.__stdout__:
        reserve_stdout()
    for number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) == signal.SIG_DFL:  # nohup has it ignored
            signal.signal(number, interrupt)
    TYPED[:] = sys.orig_argv if sys.argv[0].endswith(".py") else sys.argv
    try:
        sys.exit(command(sys.argv[1:]))
    except KeyboardInterrupt as interruption:
        tell("\nInterrupted; no certificate was made.")
        sys.exit(128 + next(iter(interruption.args), signal.SIGINT))
    except BrokenPipeError:
        drop_output()
        sys.exit(141)  # as a shell reports a closed pipe


def collect_less_garbage() -> None:
    """Searching the libraries' objects for it takes a quarter of a short command, much of that at the exit. This is
    not for a command that runs the user's code, whose garbage may be large, or hold a file that is not yet flushed."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def certify_cli() -> NoReturn:
    if sys.argv[1:2] in (["returns"], ["logs"]):
        collect_less_garbage()
    leave_with(certify)


def improve_cli() -> NoReturn:
    collect_less_garbage()
    leave_with(Improve.cli)
