"""Telling an address on this machine from one on a network."""

import socket
from ipaddress import ip_address


def is_loopback(host: str) -> bool:
    """By the spelling alone: no name is looked up."""
    if host.lower().rstrip(".").rpartition(".")[2] == "localhost":
        return True
    try:
        address = ip_address(socket.getaddrinfo(host, None, flags=socket.AI_NUMERICHOST)[0][4][0])
    except (OSError, ValueError):
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
