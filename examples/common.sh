# Sourced by each story.sh. Copies the story's project to the folder that the story was given, or
# to a temporary one, goes there, and defines the words that the stories are told in.

story=$(cd "$(dirname "$0")" && pwd)
examples=$(dirname "$story")

if ! program=$(command -v "${PENSTOCK:-penstock}"); then
    echo "Put penstock on the PATH, or set PENSTOCK to its path." >&2
    exit 2
fi
[[ $program == /* ]] || program=$PWD/$program

folder=${1:-$(mktemp -d)}
mkdir -p "$folder"
if [[ -n $(ls -A "$folder") ]]; then
    echo "$folder is not empty." >&2
    exit 2
fi
cp -R "$story/." "$folder"
cd "$folder"
rm story.sh
mkdir data

# Commands are shown on 3, so that they stay out of what a story pipes or captures.
exec 3>&1

finish() {
    for job in $(jobs -p); do kill "$job" 2>/dev/null || true; done
    wait
    printf '\nThe project and its lake are in %s\n' "$PWD"
}
trap finish EXIT

fail() {
    echo "The story went wrong: $*" >&2
    exit 1
}

say() { printf '\n# %s\n' "$*"; }

show() {
    local word line='$'
    for word; do [[ $word == *' '* ]] && line+=" \"$word\"" || line+=" $word"; done
    echo "$line" >&3
}

penstock() {
    show penstock "$@"
    "$program" "$@"
}

# fails COMMAND...: the command must exit with 1.
fails() {
    local code=0
    "$@" || code=$?
    ((code == 1)) || fail "\`$*\` exited with $code, not 1"
}

# edit FILE OLD NEW: replaces the first OLD in the file, as you would in an editor.
edit() {
    local text
    text=$(<"$1")
    [[ $text == *"$2"* ]] || fail "$1 does not have: $2"
    show edit "$1"
    printf '%s\n' "${text%%"$2"*}$3${text#*"$2"}" | tee "$1.new" | diff "$1" - | grep '^[<>]' || true
    mv "$1.new" "$1"
}

# eventually COMMAND...: repeats the command until it succeeds, for up to a minute.
eventually() {
    local deadline=$((SECONDS + 60))
    until "$@"; do
        ((SECONDS < deadline)) || fail "\`$*\` did not come true"
        sleep 0.1
    done
}

# orders FIRST LAST [OPTION...]: prints the orders of those days of March 2024.
orders() { python3 "$examples/orders.py" "$@"; }
