"""URL parsing, and proxy and certificate settings from the environment variables that the OpenAI SDK reads."""

import functools
import os
import re
import ssl
import urllib.request

import certifi
from yarl import URL

from quiesce.errors import ConfigError

SCHEME = re.compile(r"[a-z][a-z0-9+.-]*://", re.I)


def parse_url(text: str) -> URL:
    """Parse `text` as a URL whose scheme defaults to https. Raises `ValueError`."""
    text = text.strip()
    return URL(text if SCHEME.match(text) else f"https://{text}")


def get_proxy(url: URL) -> str | None:
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(f"{url.host}:{url.port}"):
        return None
    if proxy.startswith("socks"):
        raise ConfigError(
            "SOCKS proxies are not supported. Set HTTPS_PROXY to an HTTP proxy, or list the host in NO_PROXY."
        )
    return proxy if "://" in proxy else f"http://{proxy}"


def get_ssl_context() -> ssl.SSLContext:
    """Return the cached SSL context. The first call blocks while it loads the certificates."""
    return _create_ssl_context(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))


@functools.cache
def _create_ssl_context(ca_file: str | None, ca_directory: str | None) -> ssl.SSLContext:
    try:
        if ca_file or ca_directory:
            return ssl.create_default_context(cafile=ca_file or None, capath=ca_directory or None)
    except OSError as error:
        raise ConfigError(f"Cannot load the certificates in SSL_CERT_FILE: {error.strerror}.") from None
    context = ssl.create_default_context()
    context.load_verify_locations(certifi.where())
    return context
