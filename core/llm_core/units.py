"""Memory size units and formatting."""

MIB, GIB = 2**20, 2**30


def format_gib(size_bytes: float) -> str:
    """Format as GiB, with two decimals below 1 GiB so that 40 MiB does not round to zero."""
    return f"{size_bytes / GIB:.{2 if size_bytes < GIB else 1}f} GiB"
