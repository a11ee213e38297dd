"""The unit of which the report of `explain` is made, and the ways in which it writes numbers."""

from typing import NamedTuple


class Finding(NamedTuple):
    """One fact about a loop."""

    # The line in the loop's own section, as "label: text".
    line: str
    # If the fact costs time, or multiplies the memory, an entry for the summary that says so, and
    # what to do about it. The entry follows the name of the loop, so it starts with a verb.
    cost: str = ""


def counted(number: object, noun: str, plural: str = "") -> str:
    """Returns "1 step" or "3 steps", for example. The number may be a symbolic size."""
    return f"1 {noun}" if str(number) == "1" else f"{number} {plural or noun + 's'}"


def rounded_bytes(size: int) -> str:
    """Returns "12 bytes" or "1.5 MiB", for example."""
    for unit, name in ((2**40, "TiB"), (2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")):
        if size >= unit:
            return f"{size / unit:.1f} {name}"
    return counted(size, "byte")


def exact_bytes(size: int) -> str:
    """Returns "12 bytes" or "1536 bytes (1.5 KiB)", for a size that a user may set a budget by."""
    return counted(size, "byte") + (f" ({rounded_bytes(size)})" if size >= 2**10 else "")


def sentences(*parts: str) -> str:
    """Joins the parts that are not empty."""
    return " ".join(filter(None, parts))
