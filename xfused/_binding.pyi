from collections.abc import Callable, Sequence
from typing import Any

def supported_instruction_sets() -> list[str]: ...
def advise_huge_pages(address: int, size: int, /) -> None: ...
def signature(
    arguments: tuple[Any, ...], written: int, scope: str, watchers: tuple[Any, ...], /
) -> bytes | None: ...
def run_cached(
    routes: dict[Any, Any],
    arguments: tuple[Any, ...],
    written: int,
    scope: str,
    watchers: tuple[Any, ...],
    /,
) -> Any: ...

class Plan:
    def __init__(
        self,
        op: str,
        arguments: int,
        allocators: tuple[Callable[[], Any], ...],
        results: Sequence[int],
        written: Sequence[int],
        single: bool,
        device: int,
        stream: Callable[[], int] | None,
        threads: Callable[[], int] | None,
    ) -> None: ...
    def add_launch(
        self, function: int, operands: Sequence[Any], scalars: tuple[float, ...], /
    ) -> None: ...
    def __call__(self, arguments: tuple[Any, ...], /) -> Any: ...
