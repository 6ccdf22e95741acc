"""Times a built bundle beside its peers. Run each module from the repository's root: `python -m benchmarks.scan`."""

import sys
from pathlib import Path

# The harness loads bundles and owns the float64 oracles. A GPU host need not have it installed.
sys.path.append(str(Path(__file__).resolve().parent.parent / "harness"))
