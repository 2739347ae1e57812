"""`python -m serving` is the `headwatch` command."""

import sys

from serving.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
