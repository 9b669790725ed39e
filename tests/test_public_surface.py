"""What is public is kept for good. data/public_surface.txt may gain lines and keyword arguments, and never lose any."""

import inspect
from pathlib import Path

import typer

import thinbit
from thinbit.cli.main import app

PINNED = Path(__file__).parent / "data/public_surface.txt"


def arguments(name, function):
    """A line for the callable, and one for each argument with its place and default."""
    yield name
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        default = "" if each.default is each.empty else f"={each.default!r}"
        place = {each.KEYWORD_ONLY: "*", each.VAR_KEYWORD: "**"}.get(each.kind, place)
        yield f"{name}({place}, {each.name}{default})"


def flags(name, command):
    yield name
    yield from (f"{name} {flag}" for each in command.params for flag in (*each.opts, *each.secondary_opts))
    for word, inner in getattr(command, "commands", {}).items():
        yield from flags(f"{name} {word}", inner)


def surface():
    for module in (thinbit, thinbit.diffusion, thinbit.train):
        for name, value in ((f"{module.__name__}.{name}", getattr(module, name)) for name in module.__all__):
            yield from [name] if value is thinbit.ThinbitError else arguments(name, value)
            for member in vars(value) if inspect.isclass(value) else ():
                if not member.startswith("_"):
                    method = getattr(value, member)
                    yield from arguments(f"{name}.{member}", method) if callable(method) else [f"{name}.{member}"]
    yield from flags("thinbit", typer.main.get_command(app))


def test_the_public_surface_is_the_pinned_one():
    pinned, now = set(PINNED.read_text().splitlines()), set(surface())
    assert not pinned - now, "These are promised to users."
    assert not now - pinned, "Add these to the file, or make them private."
