"""`python -m viceroy` is the same as `viceroy`."""

import sys

from viceroy.cli import main

if __name__ == "__main__":
    sys.exit(main())
