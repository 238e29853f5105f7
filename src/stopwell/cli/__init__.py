"""The `stopwell` command, which parses arguments and prints results."""

from stopwell.cli.options import main as main
