import argparse
import sys

from ..errors import exit_status
from .command import add_arguments, run

parser = argparse.ArgumentParser(prog="python -m ssd_qualify.audit")
add_arguments(parser)
sys.exit(exit_status(lambda: run(parser.parse_args())))
