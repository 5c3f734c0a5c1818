"""`source.storage`: how to reach a source's bucket, where that differs from what the environment says."""

from collections.abc import Mapping
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from latentmill.core.specs import Section

_KEYS_OF_SCHEME = {
    "s3": ("anonymous", "endpoint_url", "profile", "requester_pays"),
    "gs": ("anonymous", "endpoint_url", "requester_pays"),
    "az": ("anonymous", "endpoint_url"),
}
_AZURE_HOSTS = (".blob.core.windows.net", ".blob.core.usgovcloudapi.net", ".blob.core.chinacloudapi.cn")


def _check_endpoint(url: str) -> str:
    if set(url) & set("@?#"):
        raise ValueError("leave out the password or token, and give credentials in the environment")
    if not url.startswith(("http://", "https://")) or set(url) & set("\\ ") or not urlsplit(url).hostname:
        raise ValueError("write the server's address, such as https://s3.example.org")
    return url.rstrip("/")


class StorageSpec(Section):
    """These settings hold no secret, since they are copied into deployments, plans and manifests."""

    anonymous: bool = False
    endpoint_url: Annotated[str, AfterValidator(_check_endpoint)] | None = None
    profile: Annotated[str, Field(min_length=1)] | None = None
    requester_pays: bool = False

    @classmethod
    def recorded_in(cls, source_settings: Mapping[str, Any]) -> "StorageSpec":
        return cls.model_validate(source_settings.get("storage", {}))

    def problem_with(self, uri: str) -> str | None:
        """Why these settings cannot be used for the source at `uri`."""
        scheme = uri.partition("://")[0]
        for key in self.model_dump(exclude_defaults=True):
            if key not in _KEYS_OF_SCHEME.get(scheme, ()):
                schemes = " or ".join(f"{name}://" for name, keys in _KEYS_OF_SCHEME.items() if key in keys)
                return f"has `{key}`, which is only for a source on {schemes}. Remove it."
        if self.anonymous and (self.profile or self.requester_pays):
            return "has `anonymous`, which rules out `profile` and `requester_pays`. Remove one of them."
        # S3 signs a request for one host. Google and Azure send a token, which any host that gets it could use.
        if self.endpoint_url and not self.anonymous and scheme != "s3":
            url = urlsplit(self.endpoint_url)
            if not (scheme == "az" and url.scheme == "https" and str(url.hostname).endswith(_AZURE_HOSTS)):
                return f"would send your access token to {url.hostname}. Correct that, or add `anonymous: true`."
        return None


FROM_ENVIRONMENT = StorageSpec()
