"""Replays one seed, and prints its whole timeline."""

import sys

from tests.sim.run import Run

run = Run(int(sys.argv[1]))
try:
    run.play()
finally:
    print(run.fleet.manifest, run.world.format_timeline(), sep="\n")
