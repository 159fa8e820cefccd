"""Which network interface gloo is to use."""

import contextlib
import fcntl
import ipaddress
import os
import socket
import struct
import sys

from abreast.utils.environment import LOOPBACK

_VARIABLE = "GLOO_SOCKET_IFNAME"
_SIOCGIFADDR = 0x8915


def choose_interface(rank_zero: str | None, *, on_one_machine: bool) -> None:
    """gloo offers its peers the address of this host's name, which on many systems is a loopback one."""
    if _VARIABLE in os.environ:
        return
    if on_one_machine:
        os.environ[_VARIABLE] = LOOPBACK
    elif rank_zero is not None and sys.platform == "linux" and not has_public_name():
        with contextlib.suppress(OSError, KeyError):
            os.environ[_VARIABLE] = _interfaces()[own_address_towards(rank_zero)]


def own_address_towards(host: str) -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        # This only looks the route up. Nothing is sent.
        probe.connect((host, 1))
        return str(probe.getsockname()[0])


def has_public_name() -> bool:
    try:
        return not ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback
    except OSError:
        return False


def _interfaces() -> dict[str, str]:
    names = {}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(handle, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                names[socket.inet_ntoa(answer[20:24])] = name
    return names
