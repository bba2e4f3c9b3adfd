"""Draws rates as bars in an SVG, with a whisker for the range of the rounds."""

from itertools import groupby
from statistics import median
from xml.etree.ElementTree import Element, SubElement, tostring

from draftwire_cli.bench.figures import Figures
from draftwire_cli.terminal import printable

ROW, MARGIN, LONGEST_BAR, CHARACTER = 26, 16, 420, 7.5  # pixels
OURS, OTHERS, INK = "#1a7f5a", "#a9b1ba", "#1f2328"


def chart(results: list[Figures]) -> str:
    timed = (each for each in results if each.compared_rates)
    groups = groupby(timed, lambda each: f"{each.compared.capitalize()}, {each.title}")
    return titled_chart({title: [*own] for title, own in groups})


def titled_chart(groups: dict[str, list[Figures]]) -> str:
    timed = [each for own in groups.values() for each in own]
    left = 2 * MARGIN + CHARACTER * max((len(each.system) for each in timed), default=0)
    scale = LONGEST_BAR / max((max(each.compared_rates) for each in timed), default=1)
    svg = Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "font-family": "sans-serif"})

    def add(tag: str, text: str = "", **attributes: float | str) -> None:
        spelled = {
            name.replace("_", "-"): value if isinstance(value, str) else f"{value:.0f}"
            for name, value in attributes.items()
        }
        SubElement(svg, tag, spelled).text = printable(text)

    add("rect", width="100%", height="100%", fill="white")
    y = MARGIN
    for title, own in groups.items():
        add("text", title, x=MARGIN, y=y + 14, font_weight="bold")
        for each in own:
            y += ROW
            rate, fill = (
                median(each.compared_rates),
                OURS if each.system == timed[0].system else OTHERS,
            )
            low, high = (left + scale * end(each.compared_rates) for end in (min, max))
            add("text", each.system, x=left - 8, y=y + 14, text_anchor="end")
            add("rect", x=left, y=y, width=scale * rate, height=ROW - 6, fill=fill)
            add("line", x1=low, x2=high, y1=y + 10, y2=y + 10, stroke=INK)
            add("text", f"{rate:.1f}", x=high + 8, y=y + 14)
        y += ROW + MARGIN // 2
    size = {"width": f"{left + LONGEST_BAR + 70:.0f}", "height": str(y)}
    svg.attrib |= size | {"font-size": "13", "fill": INK}
    return tostring(svg, "unicode") + "\n"
