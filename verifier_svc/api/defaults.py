"""The sampling settings that a model's makers suggest."""

from typing import TYPE_CHECKING

from draftwire.errors import RequestError
from draftwire.sampling.settings import Sampling

if TYPE_CHECKING:
    from draftwire.weights.repository import Repository

FILE = "generation_config.json"
NUMBERS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def suggested_sampling(model: "Repository") -> Sampling:
    config = model.read_json(FILE)
    given = {name: config[name] for name in NUMBERS if config.get(name) is not None}
    for name, value in given.items():
        if type(value) not in ((int,) if name == "top_k" else (int, float)):
            raise model.refusal(f"{name} in {FILE} cannot be {value!r:.40}")
    if given.get("top_k") == -1:  # as some servers write "off"
        given["top_k"] = 0
    if config.get("do_sample") is False:
        given["temperature"] = 0.0
    try:
        return Sampling(**given)
    except RequestError as error:
        raise model.refusal(f"in {FILE}, {error}") from None
