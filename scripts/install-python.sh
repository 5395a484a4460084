#!/bin/sh
# Usage: install-python.sh FOLDER torch|cake
# Fills a virtual environment from the lock, for the images and for systemd's units. torch comes
# first and by itself, so that an image keeps its gigabytes when only cake changes.
set -eu
folder=$1
cd "$(dirname "$0")/.."
build=${TORCH_BUILD:-cpu}
index=${TORCH_INDEX:-https://download.pytorch.org/whl}

case $2 in
torch)
    "${PYTHON:-python3}" -m venv "$folder"
    set -- --extra-index-url "${index%/}/$build" "torch==2.13.0+$build"
    ;;
cake) set -- . ;;
esac
exec "$folder/bin/pip" install --no-cache-dir --disable-pip-version-check \
    --constraint requirements.lock "$@"
