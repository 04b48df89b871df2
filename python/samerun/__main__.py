"""The `samerun` command."""

import signal
import sys

from ._native import run_cli


def main() -> None:
    # Python's own handler would hold Ctrl-C back until the command has ended.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(run_cli(["samerun", *sys.argv[1:]]))


if __name__ == "__main__":
    main()
