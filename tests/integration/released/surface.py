"""Prints a line for each public name, argument and flag of the installed fleetrpc."""

import dataclasses
import importlib
import inspect
import typing

import click

from fleetrpc.cli.main import fleetrpc
from fleetrpc.common.backports import Unpack

MODULES = "fleetrpc.client", "fleetrpc.client.aio", "fleetrpc.client.tvm", "fleetrpc.worker"
SPECIAL_METHODS = {"__init__", "__call__", "__getitem__", "__enter__", "__aenter__", "__array__"}
MADE_BY_USERS = {"LocalFleet", "Timing"}


def describe_function(name, function):
    yield name
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if typing.get_origin(parameter.annotation) is Unpack:
            (options,) = typing.get_args(parameter.annotation)
            yield from (f"{name}({option}=)" for option in options.__annotations__)
            yield from (f"{name}({option} is optional)" for option in options.__optional_keys__)
            continue
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            yield f"{name}({parameter.name}=)"
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.POSITIONAL_ONLY):
            yield f"{name}({parameter.name} at {position})"
        if parameter.default is not parameter.empty:
            yield f"{name}({parameter.name} is optional)"


def describe_class(name, kind):
    yield name
    if issubclass(kind, Exception):
        yield from (f"{name} is a {base.__name__}" for base in kind.__mro__)
    if dataclasses.is_dataclass(kind):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(kind))
    for member, value in inspect.getmembers(kind):
        is_public = not member.startswith("_") or member in SPECIAL_METHODS
        if is_public and (member != "__init__" or kind.__name__ in MADE_BY_USERS):
            is_function = inspect.isfunction(value)
            yield from describe_function(f"{name}.{member}", value) if is_function else [f"{name}.{member}"]


def describe_command(name, command):
    yield name
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    yield from (f"{name} argument {position}" for position in range(len(arguments)))  # users never type their names
    for option in set(command.params) - set(arguments):
        yield from (f"{name} {flag}" for flag in option.opts)
    if isinstance(command, click.Group):
        context = click.Context(command)
        for each in command.list_commands(context):
            yield from describe_command(f"{name} {each}", command.get_command(context, each))


for module in map(importlib.import_module, MODULES):
    for exported in module.__all__:
        value = getattr(module, exported)
        describe = describe_class if inspect.isclass(value) else describe_function
        print(*describe(f"{module.__name__}.{exported}", value), sep="\n")
print(*describe_command("fleetrpc", fleetrpc), sep="\n")
