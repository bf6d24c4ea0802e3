"""Measure accuracy, speed and memory, and print Markdown tables for docs/benchmarks.md.

Peers are timed in the same run and come with the `bench` extra.
"""

import argparse
import warnings
from importlib import import_module
from pathlib import Path

HELPERS = ("harness", "inputs", "plain", "r_tables")


def main() -> None:
    uses = sorted(path.stem for path in (Path(__file__).parent / "benchmarks").glob("[a-z]*.py"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("use", choices=[use for use in uses if use not in HELPERS])
    parser.add_argument("sections", nargs="*", help="the tables, or rows of `speed`, to run (default: all)")
    parser.add_argument("--data", type=Path, help="the folder of real data sets")
    arguments = parser.parse_args()
    module = import_module(f"benchmarks.{arguments.use}")
    sections = module.SECTIONS
    if unknown := set(arguments.sections) - set(sections):
        parser.error(f"no section {unknown.pop()!r}: choose from {', '.join(sections)}")
    warnings.simplefilter("ignore", UserWarning)
    names = arguments.sections or list(sections)
    if arguments.use in ("speed", "features"):
        module.report(names, arguments.data)
        return
    for name in names:
        print(f"### {arguments.use} {name}\n", flush=True)
        try:
            sections[name](arguments.data)
        except (FileNotFoundError, ModuleNotFoundError) as reason:
            print(f"Skipped: {reason}.\n")


if __name__ == "__main__":
    main()
