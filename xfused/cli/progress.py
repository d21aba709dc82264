"""A progress bar on stderr, which leaves stdout to the report."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

T = TypeVar("T")


def with_progress(items: Sequence[T], describe: Callable[[T], str]) -> Iterator[T]:
    console = Console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    # No refresh thread: it would compete with what is being timed.
    with Progress(
        *columns,
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not console.is_terminal,
    ) as progress:
        task = progress.add_task("", total=len(items))
        for done, item in enumerate(items):
            progress.update(task, completed=done, description=describe(item), refresh=True)
            if not console.is_terminal:
                console.print(f"{done + 1}/{len(items)} {describe(item)}", markup=False)
            yield item
