"""The images' health check: `cakectl health` without the imports that are most of its cost."""

import os
import sys
from pathlib import Path

from cake.ctl.client import Client
from cake.service.errors import CommandError

if __name__ == "__main__":
    try:
        sys.exit(Client(Path(os.environ["CAKE_SOCKET"])).status()["problem"])
    except CommandError as error:
        sys.exit(str(error))
