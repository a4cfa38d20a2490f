"""Sizes in bytes, as people write and read them."""

import re
from decimal import Decimal

MIB, GIB = 1 << 20, 1 << 30

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)\s*(?:([kmgt])(i?b?)|b?)", re.ASCII)


def parse_size(text: str) -> int:
    """`24GiB` and `24g` are powers of 1024, `24GB` of 1000, and a bare number is bytes."""
    match = _SIZE.fullmatch(text.strip().lower())
    if not match:
        raise ValueError("it should be a size such as 512MiB, 24GiB or 24GB")
    number, prefix, suffix = match.groups()
    unit = (1000 if suffix == "b" else 1024) ** ("kmgt".index(prefix) + 1) if prefix else 1
    return int(Decimal(number) * unit)


def format_size(size_bytes: int, *, round_up: bool = False) -> str:
    """`round_up` is for a size that someone may copy into a setting."""
    unit, name, places = (GIB, "GiB", 2) if size_bytes >= GIB else (MIB, "MiB", 1)
    steps = (
        -(-size_bytes * 10**places // unit) if round_up else round(size_bytes * 10**places / unit)
    )
    return f"{steps / 10**places:.{places}f} {name}"
