#!/usr/bin/env bash
# A new field is adopted after the fact. Usage: story.sh [EMPTY_FOLDER]
set -euo pipefail
source "$(dirname "$0")/../common.sh"

by_coupon="SELECT coupon, sum(orders) AS orders, min(day) AS since FROM coupons_daily GROUP BY 1 ORDER BY 1"

say "On 8 March the shop began to send a coupon, and gift orders that cost nothing."
orders 1 7 >data/week_1.jsonl
orders 8 14 --coupons >data/week_2.jsonl
penstock run
penstock status

say "Declaring the column fills it in the rows that are already stored."
edit orders.sql "shipping_cents BIGINT" "shipping_cents BIGINT,
    coupon         TEXT"
cat >coupons.sql <<END
CREATE MATERIALIZED VIEW coupons_daily AS
SELECT CAST(ts AS DATE) AS day, coupon, count(*) AS orders
FROM orders
WHERE coupon IS NOT NULL
GROUP BY 1, 2;
END
penstock plan
penstock run
penstock sql "$by_coupon"

say "The gift orders were rejected. Loosen the rule and replay them; the views repair themselves."
penstock sql "SELECT reason, count(*) AS records FROM orders_rejected GROUP BY 1"
edit orders.sql "cents > 0" "cents >= 0"
penstock replay orders
penstock sql "$by_coupon"

say "A second replay has nothing to do, and the registry has each version of the table."
penstock replay orders
penstock sql "SELECT version, count(*) AS columns FROM system.schema_versions GROUP BY 1 ORDER BY 1"
penstock schema orders >orders.schema.json
penstock status
