"""Strategies that several fuzzers share."""

from hypothesis import strategies as st


@st.composite
def mutated(draw, data):
    """The bytes, with a few replaced, added or taken out."""
    for _ in range(draw(st.integers(0, 3))):
        at = draw(st.integers(0, len(data)))
        data = data[:at] + draw(st.binary(max_size=2)) + data[at + draw(st.integers(0, 2)) :]
    return data


def json_values(keys, words):
    """Of any shape, but with the keys and the strings that mean something to the parser."""
    atoms = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4)
    return st.recursive(
        st.sampled_from(words) | atoms,
        lambda inner: (
            st.dictionaries(st.sampled_from(keys), inner, max_size=3) | st.lists(inner, max_size=3)
        ),
        max_leaves=8,
    )
