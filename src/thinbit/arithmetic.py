"""Integer arithmetic for tile counts and padding."""


def cdiv(a: int, b: int) -> int:
    """Division that rounds up."""
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return cdiv(a, multiple) * multiple
