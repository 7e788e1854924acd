"""Entry point of `python -m torch_corrmetrics`, which is the `corrmetrics` command."""

import sys

from torch_corrmetrics.cli import main

if __name__ == "__main__":
    sys.exit(main())
