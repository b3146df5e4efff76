#!/usr/bin/env bash
# A shop's database is copied live into a star schema. Usage: story.sh [EMPTY_FOLDER]
# SHOP_URL names a scratch PostgreSQL database that database.psql has filled.
set -euo pipefail
: "${SHOP_URL:?must name a scratch database; docs/stories/shop.md shows how to make one}"
source "$(dirname "$0")/../common.sh"

# shop SQL: one transaction in the shop's database.
shop() {
    show psql -c "$1"
    psql --no-psqlrc --quiet "$SHOP_URL" -c "$1"
}

countries="SELECT * FROM sales.country_daily_live WHERE day >= current_date ORDER BY 1, 2"
categories="SELECT category, sum(units) AS units FROM supply.category_daily GROUP BY 1 ORDER BY 1"

say "The first run copies the tables and builds the star. The plan says what a change costs."
penstock run
penstock plan

say "An old order is cancelled, which restates its day. No view reads notes or emails."
shop "UPDATE orders SET status = 'cancelled' WHERE id = 101"
penstock run
shop "UPDATE orders SET note = 'checked'; UPDATE customers SET email = upper(email)"
penstock run

say "A customer orders, moves and orders again. The past stays, and the live view has today."
shop "INSERT INTO orders VALUES (1001, now(), 3);
    INSERT INTO items VALUES (1001, 1, now(), 1, 2, 2.99)"
shop "UPDATE customers SET country = 'PT' WHERE id = 3"
shop "INSERT INTO orders VALUES (1002, now(), 3);
    INSERT INTO items VALUES (1002, 1, now(), 2, 1, 5.49)"
penstock run
penstock sql "SELECT * FROM shop.customers_history WHERE id = 3 ORDER BY valid_from"
penstock sql "$countries"

say "Segments are read as they are today, so a new one restates every day."
shop "UPDATE customers SET segment = 'business' WHERE id = 3"
penstock run

say "Supply ignores changes to products, until it asks for a backfill."
shop "UPDATE products SET category = 'puzzles' WHERE id = 1"
penstock run
penstock sql "$categories"
penstock backfill supply.category_daily
penstock sql "$categories"

say "When you are done, run this in the database: SELECT pg_drop_replication_slot('penstock_shop')"
