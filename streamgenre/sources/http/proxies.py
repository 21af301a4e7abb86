"""Selects a URL's proxy from the environment. A proxy that cannot be used is an error, never a direct connection."""

from urllib.parse import quote, urlsplit

from requests.utils import get_environ_proxies

from streamgenre.errors import SourceError
from streamgenre.sources.http.urls import PASSWORD_HINT, HttpUrl


def _find_proxy_variable(url: str) -> tuple[str, str] | None:
    """Return the name and the value of the environment variable that applies to `url`."""
    proxies = get_environ_proxies(url)
    scheme = url.partition(":")[0].lower()
    return next(((f"{key}_proxy", proxies[key].strip()) for key in (scheme, "all") if key in proxies), None)


def select_proxy(url: str) -> str | None:
    """Return the URL of the proxy for an HTTP or HTTPS `url`, or None for a direct connection."""
    if not (variable := _find_proxy_variable(url)):
        return None
    name, value = variable
    proxy_url = value if "://" in value else f"http://{value}"
    if not proxy_url.lower().startswith(("http://", "https://")):
        raise SourceError(
            f"{name} is not an http or https proxy, and SOCKS is not supported; change it, or add the host to no_proxy"
        )
    try:
        proxy = HttpUrl.parse(proxy_url)
    except SourceError:
        proxy = None
    if not proxy or proxy_url.count("@") != urlsplit(proxy_url).netloc.count("@"):
        raise SourceError(f"{name} is not a valid URL; {PASSWORD_HINT}")
    scheme, host, port = proxy.origin
    userinfo = quote(proxy.credentials, safe=":") + "@" if proxy.credentials else ""
    return f"{scheme}://{userinfo}{host}:{port}"


def require_no_proxy(rtsp_url: str) -> None:
    """Raise SourceError if a proxy applies to `rtsp_url`, since FFmpeg can only connect directly."""
    try:
        variable = _find_proxy_variable(rtsp_url)
    except ValueError:
        raise SourceError(f"not a valid URL; {PASSWORD_HINT}") from None
    if variable:
        raise SourceError(f"{variable[0]} is set, but RTSP cannot use a proxy; add the host to no_proxy")
