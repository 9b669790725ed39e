"""Integer arithmetic for tile counts and padding."""


def cdiv(a: int, b: int) -> int:
    """Division that rounds up."""
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return cdiv(a, multiple) * multiple


def next_power_of_2(a: int) -> int:
    return 1 << (a - 1).bit_length()
