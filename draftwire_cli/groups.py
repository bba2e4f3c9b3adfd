"""Lets a command take its options in groups: any dataclass whose fields are options."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from inspect import Parameter
from typing import Annotated, Any, get_args

import typer

from draftwire.settings import flag, option_in


def ungrouped(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the options of a command's groups. Groups that have the same one share it."""

    def flat(**values: Any) -> None:
        _call(command, values)

    parameters = {each.name: _for_typer(each) for each in _options(command)}
    flat.__name__, flat.__doc__ = command.__name__, command.__doc__
    flat.__annotations__ = {name: each.annotation for name, each in parameters.items()}
    vars(flat)["__signature__"] = inspect.Signature([*parameters.values()])
    return flat


def values_of(group: Any) -> dict[str, Any]:
    """By the names of its options, those of the groups inside it included."""
    values: dict[str, Any] = {}
    for each in _members(type(group)):
        value = getattr(group, each.name)
        values |= values_of(value) if is_dataclass(value) else {each.name: value}
    return values


def _members(group: Callable[..., Any]) -> Iterator[Parameter]:
    """Options and groups. A field of a dataclass that has no help is neither."""
    for each in inspect.signature(group).parameters.values():
        if _is_group(each):
            if any(_members(each.annotation)):
                yield each
        elif hasattr(each.annotation, "__metadata__") or not is_dataclass(group):
            yield each


def _options(group: Callable[..., Any]) -> Iterator[Parameter]:
    for each in _members(group):
        yield from _options(each.annotation) if _is_group(each) else [each]


def _call(group: Callable[..., Any], values: dict[str, Any]) -> Any:
    arguments = {
        each.name: _call(each.annotation, values) if _is_group(each) else values[each.name]
        for each in _members(group)
    }
    return group(**arguments)


def _is_group(parameter: Parameter) -> bool:
    return is_dataclass(parameter.annotation)


def _for_typer(parameter: Parameter) -> Parameter:
    annotation = parameter.annotation
    if option := option_in(annotation):
        flags = [flag(parameter.name)] if option.is_switch else []
        annotation = Annotated[get_args(annotation)[0], typer.Option(*flags, help=option.help)]
    return parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=annotation)
