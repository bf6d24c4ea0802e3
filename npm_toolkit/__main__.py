"""Run the command line as ``python -m npm_toolkit``."""

from npm_toolkit.cli import main

if __name__ == "__main__":
    main()
