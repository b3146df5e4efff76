#!/usr/bin/env bash
# A corrected batch goes through three Python steps. Usage: story.sh [EMPTY_FOLDER]
set -euo pipefail
source "$(dirname "$0")/../common.sh"

points="SELECT CAST(ts AS DATE) AS day, count(*) AS orders, sum(points) AS points FROM scored GROUP BY 1 ORDER BY 1"

# Shows the steps that have run since last time, with their rows, and keeps that as NAME.log.
calls() {
    show cat calls.log
    cat calls.log
    mv calls.log "$1.log"
}

say "A batch comes for each day. That of 3 March has ten times the amounts, and untidy countries."
for day in 1 2 3 4 5; do orders $day $day >data/march_$day.jsonl; done
orders 3 3 | sed -E 's/("cents": [0-9]+)/\10/; s/"DE"/" de"/' >data/march_3.jsonl
penstock run
calls first_run
penstock sql "$points"

say "The corrected file takes its place. Each step runs on that day alone."
orders 3 3 >data/march_3.jsonl
penstock run
calls corrected_batch
penstock sql "$points"

say "Points should count tax too. The first try at the last step crashes, and publishes nothing."
edit steps/score.py 'order["cents"]' 'order["cents"] + order["tax"]'
fails penstock run
show cat .penstock/failed/scored/stderr
tee crash.log <.penstock/failed/scored/stderr
penstock sql "$points"

say "Once it is fixed, only that step runs, on what the second one has kept."
edit steps/score.py 'order["tax"]' 'order["tax_cents"]'
penstock plan
penstock run
calls fixed_step
penstock sql "$points"
