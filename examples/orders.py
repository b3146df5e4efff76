"""Prints a shop's orders in March 2024 as JSON lines. A day's orders are the same every time."""

import argparse
import json
import random
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

ORDERS_A_DAY = 100


def orders(day: int, with_coupons: bool) -> Iterator[dict[str, object]]:
    draw = random.Random(day)
    midnight = datetime(2024, 3, day, tzinfo=UTC)
    for number, second in enumerate(sorted(draw.sample(range(86_400), ORDERS_A_DAY))):
        order: dict[str, object] = {
            "ts": (midnight + timedelta(seconds=second)).isoformat(),
            "order_id": day * 1000 + number,
            "country": draw.choice(["DE", "FR", "NL"]),
            "cents": draw.randrange(500, 20_000),
            "shipping_cents": draw.choice([0, 490, 990]),
        }
        coupon = draw.choices([None, "SPRING", "WELCOME", "GIFT"], [70, 15, 10, 5])[0]
        if with_coupons and coupon:
            order["coupon"] = coupon
            if coupon == "GIFT":
                order["cents"] = 0
        yield order


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int, help="the first day of the month")
    parser.add_argument("last", type=int, help="the last day, which is included")
    parser.add_argument("--coupons", action="store_true", help="give some orders a `coupon`")
    options = parser.parse_args()
    for day in range(options.first, options.last + 1):
        for order in orders(day, options.coupons):
            print(json.dumps(order))


if __name__ == "__main__":
    main()
