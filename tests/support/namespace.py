"""A network of one's own. Ray binds the outside address and may ask clouds' metadata addresses."""

import os
import shutil
import socket
import subprocess
from pathlib import Path

# Ray takes the address of the default route. This one is for documentation (RFC 5737), and leads nowhere.
_SET_UP = "ip link set lo up && ip addr add 192.0.2.1/24 dev lo && ip route add default dev lo src 192.0.2.1"


def isolating_prefix():
    """Return what runs a command apart, and ends all its processes with it, or None if nothing can."""
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    prefix = ["unshare", *user, "--net", "--pid", "--mount-proc", "--kill-child"]
    prefix += ["sh", "-c", f'{_SET_UP} && "$@"; exit $?', "sh"]
    works = shutil.which("unshare") and not subprocess.run([*prefix, "true"], capture_output=True).returncode
    return prefix if works else None


def is_isolated():
    return os.getppid() == 1 and not any(name.startswith(("e", "w")) for _, name in socket.if_nameindex())


def can_sandbox():
    """An ordinary user is root in here, and the only user. Root's sandbox needs a second one to become."""
    return bool(shutil.which("bwrap")) and Path("/proc/self/uid_map").read_text().split()[2:] != ["1"]
