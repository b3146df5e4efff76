#!/usr/bin/env bash
# A 30-day backfill is killed halfway, and resumes under live ingest. Usage: story.sh [EMPTY_FOLDER]
set -euo pipefail
source "$(dirname "$0")/../common.sh"

march=(--from 2024-03-01 --to 2024-03-31)
total="SELECT * FROM dollars_monthly WHERE month = '2024-03-01'"

# Starts a server on a free port, logging to the given file, and puts its address in `url`.
serve() {
    show penstock serve --http 127.0.0.1:0 '&'
    "$program" serve --http 127.0.0.1:0 2>"$1" &
    server=$!
    eventually grep -qs '"listening"' "$1"
    sed -n 's/.*"listening","url":"\([^"]*\)".*/\1/p' "$1" >url.new
    mv url.new url
}

# Progress comes in steps of several days, so the first one past a third is about halfway.
is_halfway() {
    [[ $("$program" status --format json) =~ \"percent_done\":\ *([0-9]+) ]] &&
        ((BASH_REMATCH[1] > 33))
}

say "Thirty days are published at a wrong exchange rate. New orders flow in."
orders 1 30 >data/march.jsonl
penstock run
penstock sql "$total"
serve first_server.log
python3 shop.py &
shop=$!
eventually test -s acknowledged.log

say "The rate is corrected at its source, which is slow today. Backfill the month."
echo '{"usd_cents_per_euro": 109, "seconds_to_answer": 0.3}' >rates.json
rm calls.log
penstock backfill dollars_daily "${march[@]}" --dry-run
penstock backfill dollars_daily "${march[@]}" &
backfill=$!

eventually is_halfway
say "About halfway, the server is killed. The days that were done stay done."
rm url
show kill -9 '$server'
kill -9 $server
wait $server 2>/dev/null || true
fails wait $backfill
penstock status
penstock sql "SELECT * FROM dollars_daily" --format csv >halfway.csv

say "The next server takes the backfill up by itself."
serve second_server.log
penstock wait dollars_monthly --through 2024-04-01 --timeout 60s
penstock sql "$total"

touch closed
wait $shop
say "The shop had $(wc -l <acknowledged.log) orders acknowledged meanwhile. Each is stored once."
penstock sql "SELECT count(*) AS orders, count(DISTINCT order_id) AS ids FROM orders WHERE _source = 'http'"
kill $server
wait $server
