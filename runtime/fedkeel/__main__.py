"""Runs the `fedkeel` command for `python -m fedkeel`."""

from fedkeel.cli import main

main(prog_name="fedkeel")
