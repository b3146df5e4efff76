"""Spells each country in capitals, with no spaces around it."""

from rows import Row, pipe


def clean(order: Row) -> Row:
    return order | {"country": order["country"].strip().upper()}


pipe(clean)
