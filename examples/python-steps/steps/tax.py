"""Adds the tax of each order's country."""

from rows import Row, pipe

PERCENT = {"DE": 19, "FR": 20, "NL": 21}


def tax(order: Row) -> Row:
    return order | {"tax_cents": order["cents"] * PERCENT[order["country"]] // 100}


pipe(tax)
