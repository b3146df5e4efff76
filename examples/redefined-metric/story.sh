#!/usr/bin/env bash
# A metric is redefined from a date on. Usage: story.sh [EMPTY_FOLDER]
set -euo pipefail
source "$(dirname "$0")/../common.sh"

around_the_date="SELECT * FROM revenue_daily WHERE day BETWEEN '2024-03-14' AND '2024-03-17' ORDER BY day"

say "March is published, with shipping counted as revenue."
orders 1 30 >data/march.jsonl
penstock run
penstock sql "$around_the_date"

say "From 16 March on, shipping is a column of its own. Earlier days must stay as reported."
edit revenue.sql "revenue_daily AS" "revenue_daily WITH (rebuild_from = '2024-03-16') AS"
edit revenue.sql "sum(cents + shipping_cents) AS revenue" "sum(cents) AS revenue,
    sum(shipping_cents) AS shipping"
penstock plan
penstock run
penstock sql "$around_the_date"

say "Two late orders arrive, one on each side of the date. Only the later one restates its day."
cat >data/late.jsonl <<END
{"ts": "2024-03-15T12:00:00Z", "order_id": 15900, "country": "DE", "cents": 1000000, "shipping_cents": 990}
{"ts": "2024-03-16T12:00:00Z", "order_id": 16900, "country": "DE", "cents": 1000000, "shipping_cents": 990}
END
penstock run
penstock sql "$around_the_date"
penstock status
