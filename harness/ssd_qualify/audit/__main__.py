import argparse
import sys
from pathlib import Path

from ..errors import exit_status
from .command import add_arguments, run

parser = argparse.ArgumentParser(prog="python -m ssd_qualify.audit")
parser.add_argument("bundle", nargs="?", type=Path, default="result", metavar="FOLDER", help="default: result")
add_arguments(parser)
sys.exit(exit_status(lambda: run(parser.parse_args())))
