"""Gives each order a loyalty point for every whole euro."""

from rows import Row, pipe


def score(order: Row) -> Row:
    cents = order["cents"]
    return {"ts": order["ts"], "order_id": order["order_id"], "points": cents // 100}


pipe(score)
