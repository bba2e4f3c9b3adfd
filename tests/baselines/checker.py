"""Holds a measured acceptance length to its reference in acceptance.yaml."""

from pathlib import Path

import yaml

FILE = Path(__file__).with_name("acceptance.yaml")
FIELDS = ("reference", "runs", "spread", "hardware", "precision")
LEAST_SHARE = 0.95
LEAST_REFERENCE = 1.3  # a draft that is miswired still gets a little above 1
REMEDY = "`make baselines` measures them anew"


def read(file=FILE):
    return yaml.safe_load(file.read_text()) or {}


def check(baselines, test_id, measured):
    entry = baselines.get(test_id) or {}
    missing = [field for field in FIELDS if entry.get(field) is None]
    assert not missing, f"the baseline of {test_id} lacks {', '.join(missing)}: {REMEDY}"
    reference = entry["reference"]
    assert reference > LEAST_REFERENCE, f"a reference of {reference} would show nothing"
    assert measured is not None, "no step had a draft"
    assert measured >= LEAST_SHARE * reference, (
        f"acceptance fell from {reference} to {measured:.3f}"
    )


def check_owners(baselines, test_ids):
    orphans = sorted(baselines.keys() - set(test_ids))
    assert not orphans, f"no test has the baselines {orphans}: {REMEDY}"
