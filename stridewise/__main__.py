"""Runs the command line as `python -m stridewise`."""

from stridewise.cli.app import main

if __name__ == "__main__":
    main()
