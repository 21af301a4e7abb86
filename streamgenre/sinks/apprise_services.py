"""Creates one Apprise service for each target of a `notify` URL, so that the targets succeed and fail independently."""

from copy import copy

from apprise import Apprise, AppriseAsset, NotifyBase
from apprise.plugins.email import NotifyEmail

READ_TIMEOUT_S = 30.0
"""With Apprise's default of 4 s, a slow server would time out and the retry would deliver the message twice."""
MENTION_SCHEMES = ("dingtalk", "mastodon", "mastodons")
"""The targets of these services are mentions within a single message."""
ASSET = AppriseAsset(
    app_id="streamgenre",
    app_desc="streamgenre",
    app_url="",
    image_url_mask="",
    image_url_logo="",
    async_mode=False,
    service_timeout=0,  # Any other value sends on a shared thread pool, which the interpreter joins at exit.
)


def create_service(url: str) -> NotifyBase | None:
    """Return the service for all targets of `url`, or None if Apprise cannot parse it."""
    service = Apprise.instantiate(url.strip(), asset=ASSET)
    if service is None:
        return None
    service.retry = 0  # Apprise's retries would repeat permanent refusals.
    instance_attributes = vars(service)  # The timeouts are here only if `url` has a valid `rto` or `cto`.
    instance_attributes.setdefault("socket_read_timeout", READ_TIMEOUT_S)
    instance_attributes.setdefault("socket_connect_timeout", service.socket_read_timeout)
    if isinstance(service, NotifyEmail):
        _configure_email(service)
    return service


def _configure_email(service: NotifyEmail) -> None:
    """Convert `cc` and `bcc` to targets, and apply the read timeout: Apprise gives SMTP only the connect timeout."""
    copy_addresses = (service.cc | service.bcc) - {address for _, address in service.targets}
    service.targets += [(service.names.get(address, False), address) for address in sorted(copy_addresses)]
    service.cc, service.bcc = set(), set()
    service.socket_connect_timeout = max(service.socket_connect_timeout, service.socket_read_timeout)


def get_scheme(service: NotifyBase) -> str:
    return str(service.url(privacy=True).partition(":")[0])


def split_service(service: NotifyBase, url: str) -> dict[str, NotifyBase]:
    """Map the ID of each target of `service`, which was created from `url`, to a service for that target only.

    A service that makes a single request, or whose targets cannot be separated, is returned whole with the ID "".
    """
    if len(service) == 1 or get_scheme(service) in MENTION_SCHEMES:
        return {"": service}
    collections = _find_target_collections(service)
    target_services = {}
    for attribute, targets in collections.items():
        for target in targets:
            target_service = create_service(url)
            assert target_service is not None
            for name, collection in collections.items():
                setattr(target_service, name, type(collection)([target] if name == attribute else []))
            target_services[f"{attribute} {target!r}"] = target_service
    if target_services and all(len(target_service) == 1 for target_service in target_services.values()):
        return target_services
    return {"": service}


def _find_target_collections(service: NotifyBase) -> dict[str, list[object] | set[object]]:
    """Return the attributes that `len(service)` counts. Their names vary by plugin: `targets`, `topics`, `rooms`."""
    collections = {}
    for name, value in vars(service).items():
        if isinstance(value, list | set):
            probe = copy(service)
            setattr(probe, name, [*value, *value])
            if len(probe) > len(service):
                collections[name] = value
    return collections
