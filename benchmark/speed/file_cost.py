"""CPU time and peak memory of the commands that read files, start-up included.

python benchmark/speed/file_cost.py returns --rows 1000000
python benchmark/speed/file_cost.py features --rows 100000 1000000
"""

import dataclasses
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Literal

import h5py
import numpy as np
import tyro

ROOT = Path(__file__).resolve().parents[2]
FEATURES = "--features age lactate creatinine ward " + " ".join(f"x{i + 1}" for i in range(16))
UNIFORM = "import sys, numpy as np; np.savetxt(sys.argv[1], np.random.default_rng(1).random(int(sys.argv[2])))"
LIMITS = "--return-min 0 --return-max 1"


@dataclasses.dataclass
class Args:
    """Write a file of each size, and measure one command on it."""

    kind: tyro.conf.Positional[Literal["returns", "states", "features", "estimate", "d4rl", "minari"]]
    """distinct returns; an ICU-Sepsis log; patients with 20 features, with or without probabilities; or HDF5"""
    rows: tuple[int, ...] = (100_000, 1_000_000)
    """the files' sizes; for states, about so many"""
    length: int = 1_000
    """HDF5: the steps of an episode"""
    program: Path = ROOT
    """the folder with the certify.py and improve_offline.py to measure"""


def write_hdf5(kind: str, rows: int, length: int) -> None:
    """Steps of HalfCheetah's size."""
    rng, ends = np.random.default_rng(1), np.arange(rows) % length == length - 1
    steps: dict[str, np.ndarray] = dict(
        observations=rng.random((rows, 17), "f4"), actions=rng.random((rows, 6), "f4"), rewards=rng.random(rows)
    )
    with h5py.File("data.hdf5", "w") as file:
        if kind == "d4rl":
            file.update(steps, terminals=ends & False, timeouts=ends)
        for first in range(0, rows, length) if kind == "minari" else ():
            episode = file.create_group(f"episode_{first // length}")
            for name, values in (steps | dict(terminations=ends[:length] & False, truncations=ends[:length])).items():
                episode.create_dataset(name, data=values[first * (name in steps) :][:length], chunks=True)


def commands(args: Args, rows: int) -> tuple[list[str], list[str]]:
    """The one that writes the file, and the one to measure."""
    improve = [str(args.program.resolve() / "improve_offline.py"), "data.csv"]
    certify = [str(args.program.resolve() / "certify.py"), "returns", "--return-min", "0"]
    if args.kind == "returns":
        return ["-c", UNIFORM, "data.csv", str(rows)], [*certify, "data.csv"]
    if args.kind in ("d4rl", "minari"):
        code = f"from benchmark.speed.file_cost import write_hdf5; write_hdf5{args.kind, rows, args.length}"
        return ["-c", code], [*certify, "data.hdf5"]
    if args.kind == "states":
        return f"-m benchmark.logs.sepsis_logs data.csv --episodes {rows * 4 // 37}".split(), improve + LIMITS.split()
    write = f"-m benchmark.logs.patients data.csv --patients {rows} --extra-features 16".split()
    if args.kind == "features":
        return write, improve + f"{FEATURES} {LIMITS}".split()
    return [*write, "--confounded"], improve + f"{FEATURES} --estimate-behavior".split()


def main(args: Args) -> None:
    for rows in args.rows:
        write, measured = commands(args, rows)
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run([sys.executable, *write], cwd=folder, check=True)
            process = subprocess.Popen([sys.executable, *measured], cwd=folder, stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
        if os.waitstatus_to_exitcode(status) not in (0, 3):
            sys.exit("error: the measured command failed.")
        gigabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
        print(f"| {args.kind} | {rows:,} | {usage.ru_utime + usage.ru_stime:.1f} s | {gigabytes:.2f} GB |", flush=True)


if __name__ == "__main__":
    main(tyro.cli(Args))
