"""`python -m jmoe` is the `jmoe` command."""

import sys

from jmoe.cli import main

if __name__ == "__main__":
    sys.exit(main())
