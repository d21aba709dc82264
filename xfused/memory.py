"""The public face of the CPU backend's cache of large blocks."""


def empty_cache() -> None:
    """Frees the large CPU blocks that xfused keeps for reuse. Live tensors are untouched."""
    from xfused.backends.cpu.memory import block_cache

    block_cache().clear()
