"""Checks which network addresses a model may access."""

import ipaddress
from collections.abc import Collection
from contextlib import suppress

_IPV4_EMBEDDING_NETWORKS = [ipaddress.ip_network(network) for network in ("64:ff9b::/96", "::ffff:0:0/96", "::/96")]
_NON_PUBLIC_NETWORKS = [
    ipaddress.ip_network(network) for network in ("192.0.0.0/24", "168.63.129.16/32", "64:ff9b:1::/48", "fec0::/10")
]


def is_public_address(address: str) -> bool:
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):  # an embedded IPv4 address is checked instead
        embedded = (
            ipaddress.IPv4Address(int(ip) & 0xFFFFFFFF)
            if any(ip in network for network in _IPV4_EMBEDDING_NETWORKS)
            else None
        )
        ip = embedded or ip.sixtofour or ip
    return ip.is_global and not ip.is_multicast and not any(ip in network for network in _NON_PUBLIC_NETWORKS)


def is_allowed_address(host: str, port: int, address: str, allow_hosts: Collection[str]) -> bool:
    """Return whether `address` is public, or `allow_hosts` lists `host`, `host:port` or a network that contains it."""
    host = host.lower().rstrip(".")
    for entry in allow_hosts:
        if entry.strip().lower() in (host, f"{host}:{port}", f"[{host}]", f"[{host}]:{port}"):
            return True
        with suppress(ValueError):
            if "/" in entry and ipaddress.ip_address(address) in ipaddress.ip_network(entry.strip(), strict=False):
                return True
    return is_public_address(address)
