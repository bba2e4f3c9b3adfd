import pytest

from tests.baselines.checker import check, check_owners, read

ENTRY = {"reference": 2.0, "runs": 2, "spread": 0.0, "hardware": "a CPU", "precision": "fp32"}


@pytest.mark.parametrize("measured", [1.9, 2.0, 3.0])
def test_a_figure_within_five_percent_or_better_passes(measured):
    assert check({"t": ENTRY}, "t", measured) is None


@pytest.mark.parametrize(
    ("baselines", "measured", "cause"),
    [
        ({"t": ENTRY}, 1.899, "fell from 2.0 to 1.899"),
        ({"t": ENTRY}, float("nan"), "fell"),
        ({"t": ENTRY}, None, "no step had a draft"),
        ({"other": ENTRY}, 2, "lacks reference"),
        ({"t": None}, 2, "lacks reference"),
        ({"t": ENTRY | {"reference": None}}, 2, "lacks reference"),
        ({"t": ENTRY | {"hardware": None}}, 2, "lacks hardware"),
        ({"t": ENTRY | {"reference": 1.3}}, 2, "would show nothing"),
    ],
    ids=["regression", "nan", "undrafted", "missing", "null", "null-figure", "no-source", "weak"],
)
def test_anything_else_fails(baselines, measured, cause):
    with pytest.raises(AssertionError, match=cause):
        check(baselines, "t", measured)


def test_an_orphaned_entry_fails():
    with pytest.raises(AssertionError, match=r"\['gone'\]"):
        check_owners({"t": ENTRY, "gone": ENTRY}, ["t"])


def test_an_empty_file_has_no_entries(tmp_path):
    (tmp_path / "empty.yaml").touch()
    assert read(tmp_path / "empty.yaml") == {}
