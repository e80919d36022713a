"""`python -m pytest_memprofile._cli`, for where the command is not on PATH."""

import sys

from pytest_memprofile._cli import main

if __name__ == "__main__":
    sys.exit(main())
