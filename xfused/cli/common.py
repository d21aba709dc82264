"""Option parsers and the console, which the commands share."""

import argparse
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from rich.console import Console


def list_of(
    convert: Callable[[str], Any], choices: Collection[Any] = ()
) -> Callable[[str], list[Any]]:
    def parse(text: str) -> list[Any]:
        values = [convert(item.strip().lower()) for item in text.split(",")]
        for value in values:
            if choices and value not in choices:
                raise argparse.ArgumentTypeError(f"expected {', '.join(choices)}; got {value!r}")
        return values

    parse.__name__ = "comma-separated list"
    return parse


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)


def output_file(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"expected a file in a folder that exists, got {text!r}")
    return path


def wide_console() -> Console:
    """In a pipe or a file there is no edge to fold at."""
    console = Console()
    return console if console.is_terminal else Console(width=200)
