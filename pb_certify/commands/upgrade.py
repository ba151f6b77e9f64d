"""certify.py upgrade RUN_DIR"""

import dataclasses
from pathlib import Path

import tyro

from pb_certify.upgrade.checkpoints import upgrade


@dataclasses.dataclass
class Args:
    """Make the checkpoint of an earlier release's run one that --resume takes. Nothing else in the folder changes."""

    run_dir: tyro.conf.Positional[Path]
    """the run's folder"""


def cli(words: list[str]) -> int:
    folder = tyro.cli(Args, args=words, prog="certify.py upgrade").run_dir
    print(f"{folder} {'is upgraded' if upgrade(folder) else 'needs no upgrade'}: its script can go on with --resume.")
    return 0
