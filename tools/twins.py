"""Keep the code that the scripts repeat identical.

    python tools/twins.py                        # list what has drifted apart
    python tools/twins.py sac_baseline.py        # copy all of that file's shared code to its twins
    python tools/twins.py sac_baseline.py SAC    # copy only the named functions and classes

Twins are top-level functions and classes of the same name in the scripts at the project's root.
"""

import argparse
import ast
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
OWN = {"Args", "main", "make_agent"}  # where the algorithms differ


def definitions(path: Path) -> dict[str, tuple[slice, list[str]]]:
    """Each function or class that may have a twin: where its lines are, and the lines."""
    text = path.read_text(encoding="utf-8")
    found = {}
    for node in ast.parse(text).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name not in OWN:
            span = slice(min(part.lineno for part in [node, *node.decorator_list]) - 1, node.end_lineno)
            found[node.name] = span, text.splitlines(keepends=True)[span]
    return found


def sources(root: Path) -> list[Path]:
    return sorted(root.glob("*.py"))


def drifted(root: Path = ROOT) -> dict[str, list[list[str]]]:
    """For each name that has several versions, the files grouped by version."""
    versions: dict[str, dict[str, list[str]]] = {}
    for path in sources(root):
        for name, (_, lines) in definitions(path).items():
            versions.setdefault(name, {}).setdefault("".join(lines), []).append(path.name)
    return {name: list(groups.values()) for name, groups in versions.items() if len(groups) > 1}


def copy_to_twins(source: Path, names: list[str]) -> None:
    edited = definitions(source)
    if unknown := set(names) - set(edited):
        sys.exit(f"{source} has no shared function or class called {', '.join(sorted(unknown))}.")
    for path in sources(source.resolve().parent):
        lines = path.read_text(encoding="utf-8").splitlines(keepends=True)
        for name, (span, old) in reversed(definitions(path).items()):  # from the end, so that spans stay valid
            if name in (names or edited) and old != edited[name][1]:
                lines[span] = edited[name][1]
                path.write_text("".join(lines), encoding="utf-8")
                print(f"{path.name}: {name}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", nargs="?", type=Path, help="the script that was edited")
    parser.add_argument("names", nargs="*", help="what to copy; all shared code if left out")
    args = parser.parse_args()
    if args.source:
        if not args.source.is_file():
            parser.error(f"{args.source} does not exist")
        copy_to_twins(args.source, args.names)
    drift = drifted(args.source.resolve().parent if args.source else ROOT)
    for name, groups in drift.items():
        print(f"{name} differs: {' | '.join(', '.join(files) for files in groups)}")
    return int(bool(drift))


if __name__ == "__main__":
    sys.exit(main())
