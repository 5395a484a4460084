# shellcheck shell=sh
# What node.sh and systemd/install.sh share: finding the cluster key, and editing NAME=value files.

fail() {
    printf '%s\n' "$*" >&2
    exit 2
}

# Without a byte order mark, carriage returns, or the spaces and quotes round each line.
tidy() {
    LC_ALL=C sed -e "s/^$(printf '\357\273\277')//" -e 's/^[[:space:]]*//' -e 's/[[:space:]]*$//' \
        -e "s/^\([\"']\)\(.*\)\1\$/\2/"
}

# PowerShell's > writes it, and sed would make a mess of it.
refuse_utf16() {
    [ ! -f "$1" ] || case $(od -An -N2 -tx1 "$1") in
    *"ff fe" | *"fe ff") fail "$1 is UTF-16; save it as UTF-8" ;;
    esac
}

# setting FILE NAME
setting() {
    [ ! -f "$1" ] || tidy <"$1" | sed -n "s/^\(export \)\{0,1\}$2 *=//p" | tail -n 1 |
        sed 's/[[:space:]]\{1,\}#.*//' | tidy
}

# save FILE NAME VALUE. In single quotes, neither Compose nor systemd reads anything into a value.
save() {
    case $3 in *[\'\\]* | *"
"*) fail "$2 cannot hold a single quote, a backslash or a line break" ;; esac
    tidy <"$1" | NAME=$2 LINE="$2='$3'" awk '
        $0 ~ "^(export )?" ENVIRON["NAME"] " *=" { if (!done++) print ENVIRON["LINE"]; next }
        { print }
        END { if (!done) print ENVIRON["LINE"] }' >"$1.new"
    mv "$1.new" "$1"
}

# The key that the environment gives, if it gives one.
given_key() {
    if [ -n "${CAKE_CLUSTER_KEY_FILE:-}" ]; then
        [ -r "$CAKE_CLUSTER_KEY_FILE" ] || fail "cannot read $CAKE_CLUSTER_KEY_FILE"
        refuse_utf16 "$CAKE_CLUSTER_KEY_FILE"
        tidy <"$CAKE_CLUSTER_KEY_FILE" | grep . || fail "$CAKE_CLUSTER_KEY_FILE is empty"
    else
        printf '%s\n' "${CAKE_CLUSTER_KEY:-}" | tidy
    fi
}

# settle_key ROLE KEY. With no KEY a master makes one, and a worker asks.
settle_key() {
    key=$2
    if [ -z "$key" ] && [ "$1" = master ]; then
        key=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
    elif [ -z "$key" ] && [ -t 0 ]; then
        printf "Paste the master's cluster key: " >&2
        key=$(head -n 1 | tidy)
    fi
    [ -n "$key" ] || fail "a worker needs the master's key, in CAKE_CLUSTER_KEY or CAKE_CLUSTER_KEY_FILE"
    [ "${#key}" -ge 20 ] || fail "the cluster key is shorter than 20 characters"
    printf '%s\n' "$key"
}
