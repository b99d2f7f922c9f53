"""Runs the command line for `python -m quant_core`."""

import sys

from .cli import main

sys.exit(main())
