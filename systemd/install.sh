#!/bin/sh
# Usage, as root: install.sh master|worker|compose
# Installs or upgrades that unit and starts it. MODEL names a master's model. The cluster key comes
# from CAKE_CLUSTER_KEY, CAKE_CLUSTER_KEY_FILE or an earlier install, or is made or asked for.
set -eu
umask 022
top=$(cd "$(dirname "$0")/.." && pwd)
. "$top/scripts/settings.sh"
role=${1:-}
case $role in master | worker | compose) ;; *) fail "usage: $0 master|worker|compose" ;; esac
[ "$(id -u)" = 0 ] || fail "run this as root"
mkdir -p /etc/cake

install_settings() (
    umask 077
    refuse_utf16 "/etc/cake/$role.env"
    key=$(given_key)
    [ -n "$key" ] || [ ! -s /etc/cake/cluster.key ] || key=$(cat /etc/cake/cluster.key)
    key=$(settle_key "$role" "$key")
    printf '%s\n' "$key" >/etc/cake/cluster.key
    [ -f "/etc/cake/$role.env" ] ||
        echo "# Options for cake-$role, one CAKE_SOME_OPTION=value a line." >"/etc/cake/$role.env"
    [ -z "${MODEL:-}" ] || save "/etc/cake/$role.env" CAKE_MODEL "$MODEL"
    "$top/systemd/check-options.sh" "/etc/cake/$role.env"
)

if [ "$role" = compose ]; then
    ln -sfn "$top" /etc/cake/compose
    ln -sf "$top/scripts/cakectl" /usr/local/bin/cakectl
else
    "${PYTHON:-python3}" -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' ||
        fail "this needs Python 3.11 or later with venv (python3-venv); PYTHON can name one"
    install_settings
    id cake >/dev/null 2>&1 || useradd --system --user-group --shell /usr/sbin/nologin cake
    # The CPU's torch is small. Where there is a card, cake-node fetches the build that suits it.
    "$top/scripts/install-python.sh" /opt/cake torch
    "$top/scripts/install-python.sh" /opt/cake cake
    install "$top/systemd/check-options.sh" /opt/cake/bin/
    ln -sf /opt/cake/bin/cakectl /usr/local/bin/cakectl
fi

install -m 644 "$top/systemd/cake-$role.service" /etc/systemd/system/
systemctl daemon-reload
systemctl enable "cake-$role"
systemctl restart "cake-$role"
echo "cake-$role is running. Watch it with: sudo cakectl status"
[ "$role" != master ] || echo "Workers need the key in /etc/cake/cluster.key."
