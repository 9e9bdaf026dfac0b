"""`python -m quantscope` is the same command as `quantscope`."""

import sys

from pipeline.cli.entry import run_command

if __name__ == "__main__":
    sys.exit(run_command())
