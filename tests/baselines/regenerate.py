"""`make baselines`: runs the acceptance tests on two instruction sets, and rewrites their file.

Its arguments go to pytest. If they pick some of the tests, the others keep their baselines.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

import yaml

from draftwire.backends.cpu.native import INSTRUCTION_SETS
from tests.baselines import checker

HEADER = "# Acceptance lengths. Written by `make baselines`: see docs/development.md.\n"
PRECISION = "weights as stored, unless the case rounds its draft, with fp32 arithmetic"
# The tiny models are trained anew, so torch's own arithmetic is varied too.
PLAIN_TORCH = {"ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "COMPATIBLE"}


def start(instruction_set, record):
    variables = {"ACCEPTANCE_BUILD": instruction_set, "ACCEPTANCE_RECORD": str(record)}
    variables |= {"OMP_NUM_THREADS": "1"} | (PLAIN_TORCH if instruction_set == "baseline" else {})
    tests = f"{Path(__file__).with_name('test_acceptance.py')}::test_acceptance_length"
    return subprocess.Popen(
        [sys.executable, "-m", "pytest", "-q", tests, *sys.argv[1:]], env=os.environ | variables
    )


def main():
    if len(INSTRUCTION_SETS) < 2:
        raise SystemExit("this CPU runs only one of the kernels' builds")
    builds, figures = (INSTRUCTION_SETS[0], "baseline"), {}
    with TemporaryDirectory() as folder:
        runs = [start(build, Path(folder) / build) for build in builds]
        if any([run.wait() for run in runs]):  # noqa: C419 - waits for both
            raise SystemExit("a test failed, so nothing was written")
        for build in builds:
            for test_id, figure in map(json.loads, (Path(folder) / build).read_text().splitlines()):
                figures.setdefault(test_id, []).append(figure)
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    baselines = {
        test_id: {
            "reference": round(mean(own), 3),
            "runs": len(own),
            "spread": round(max(own) - min(own), 3),
            "hardware": f"{cpu}, with the {' and '.join(builds)} builds",
            "precision": PRECISION,
        }
        for test_id, own in figures.items()
    }
    for test_id, own in figures.items():
        checker.check(baselines, test_id, min(own))
    baselines = (checker.read() if sys.argv[1:] else {}) | baselines
    checker.FILE.write_text(HEADER + yaml.safe_dump(baselines, sort_keys=False, width=200))


if __name__ == "__main__":
    main()
