"""Tree expansion, which all drafting methods share."""
