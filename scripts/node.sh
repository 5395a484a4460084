#!/bin/sh
# Writes .env for this host, from ROLE, MODEL and the cluster key. The rest of an existing one stays.
set -eu
umask 077
top=$(dirname "$0")/..
. "$top/scripts/settings.sh"
env=$top/.env
refuse_utf16 "$env"

given=$(given_key)
role=${ROLE:-$(setting "$env" CAKE_ROLE)}
[ -n "$role" ] || role=$([ -n "$given" ] && echo worker || echo master)
case $role in master | worker) ;; *) fail "ROLE is master or worker, not '$role'" ;; esac
kept=$(setting "$env" CAKE_CLUSTER_KEY)
# A master's own key, which it may have made by mistake, is not that of the cluster it now joins.
[ "$(setting "$env" CAKE_ROLE) $role" != "master worker" ] || kept=
key=$(settle_key "$role" "${given:-$kept}")

runtime=$(setting "$env" CAKE_RUNTIME)
if runtimes=$(docker info --format '{{json .Runtimes}}' 2>/dev/null); then
    case $runtimes in *'"nvidia"'*) runtime=nvidia ;; *) runtime=runc ;; esac
else
    echo "Docker does not answer. Once it does, run this again to choose the GPU runtime." >&2
fi

draft=$env.draft
trap 'rm -f "$draft" "$draft.new"' EXIT
cat "$([ -f "$env" ] && echo "$env" || echo "$env.example")" >"$draft"
save "$draft" CAKE_ROLE "$role"
save "$draft" CAKE_CLUSTER_KEY "$key"
save "$draft" CAKE_RUNTIME "${runtime:-runc}"
[ -z "${MODEL:-}" ] || save "$draft" CAKE_MODEL "$MODEL"
mv "$draft" "$env"

echo "Wrote .env for a $role, with the ${runtime:-runc} runtime. Start it with: docker compose up -d"
[ "$role" = worker ] ||
    echo "On each other machine run 'make node ROLE=worker', and paste CAKE_CLUSTER_KEY from this .env."
