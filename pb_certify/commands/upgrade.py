"""certify.py upgrade RUN_DIR"""

import dataclasses
from pathlib import Path

import tyro

from pb_certify.commands.exits import exit_codes
from pb_certify.upgrade.checkpoints import upgrade


@dataclasses.dataclass
class Args:
    """Make the checkpoint of an earlier release's run one that --resume takes. Nothing else in the folder changes."""

    run_dir: tyro.conf.Positional[Path]
    """the run's folder"""


def cli(words: list[str]) -> int:
    folder = tyro.cli(Args, args=words, prog="certify.py upgrade").run_dir
    with exit_codes():
        print(f"{folder} {'is upgraded' if upgrade(folder) else 'needs no upgrade'}: go on with its script's --resume.")
    return 0
