"""Writes a benchmark's JSON and its chart."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

from draftwire import DraftwireError
from draftwire_cli.bench.chart import chart
from draftwire_cli.bench.figures import Figures

FORMAT = 1


@dataclass(frozen=True)
class OutputOptions:
    json_file: Annotated[Path | None, Option(help="Write every figure to this file.")] = None
    chart: Annotated[Path | None, Option(help="Draw the rates in this SVG file.")] = None

    def check(self, *inputs: Path | None) -> None:
        """Fails now, and not after an hour of measuring."""
        taken = {each.resolve() for each in inputs if each}
        for path in (each.resolve() for each in (self.json_file, self.chart) if each):
            if path in taken:
                raise DraftwireError(f"{path} is named twice, and would be overwritten")
            taken.add(path)
            place = path if path.exists() else path.parent
            if path.is_dir() or not (path.parent.is_dir() and os.access(place, os.W_OK)):
                raise DraftwireError(f"cannot write {path}: it must be a file in a writable folder")

    def save(self, about: dict[str, object], results: list[Figures]) -> None:
        whole = {"format": FORMAT, **about, "results": [*map(asdict, results)]}
        texts = {self.json_file: json.dumps(whole, indent=1) + "\n", self.chart: chart(results)}
        for path, text in texts.items():
            try:
                if path:
                    path.write_text(text, encoding="utf-8")
            except OSError as error:
                raise DraftwireError(f"cannot write {path}: {error.strerror}") from None
