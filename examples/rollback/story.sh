#!/usr/bin/env bash
# An audit stops one bad deploy, and another is rolled back. Usage: story.sh [EMPTY_FOLDER]
set -euo pipefail
source "$(dirname "$0")/../common.sh"

total="SELECT * FROM revenue_monthly"

say "What a pull request runs needs no lake. Then a week is published."
penstock plan --offline
penstock test
orders 1 7 >data/week.jsonl
penstock run
penstock sql "$total"

say "The first bad deploy loses orders with free shipping. The test misses that; the audit does not."
edit revenue.sql "FROM orders" "FROM orders WHERE shipping_cents > 0"
penstock test
fails penstock run
penstock status
penstock sql "$total"
edit revenue.sql "FROM orders WHERE shipping_cents > 0" "FROM orders"
penstock run

say "The second counts shipping as revenue. It passes the audits, and nobody runs the test."
edit revenue.sql "sum(cents)" "sum(cents + shipping_cents)"
penstock run
penstock sql "$total"

say "One command brings the right numbers back."
penstock rollback revenue_daily
penstock sql "$total"

say "While the project has the bad definition, the view is held. Orders still load."
orders 8 8 >data/next_day.jsonl
penstock run
penstock status

say "The test shows the mistake. With the definition put back, the view catches up."
fails penstock test
edit revenue.sql "sum(cents + shipping_cents)" "sum(cents)"
penstock test
penstock run
penstock sql "$total"
