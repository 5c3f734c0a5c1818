"""Give Lance the source's credentials, and classify its errors."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

from latentmill.core.errors import EpisodeError, Error, JobError, MachineError, describe, raise_if_machine_fault
from latentmill.core.storage_spec import StorageSpec

Options = Callable[[], dict[str, str]]  # each call renews temporary credentials if they are about to expire

# Lance raises the same exceptions for a damaged file as for a failed request, so only their text tells them apart.
_NOT_THE_DATA = re.compile(r"Generic (S3|GCS|MicrosoftAzure) error|The operation lacked|os error (?!2[012]?\))")
_LEFT_OUT = re.compile(r",? (location: )?\S+\.rs:\d+:\d+|\?\S+")  # Lance's source lines, and any token in a URL
_NO_KEY = "-"  # given none at all, Lance would search for one, even to send unsigned requests


def options_for(uri: str, settings: StorageSpec) -> Options:
    """Lance makes its own requests. These options make it reach what the listing reached, as the same user."""
    if (scheme := uri.partition("://")[0]) == "hf":
        raise JobError(f"{uri}: Lance tables on the Hub are not supported. Download them with `hf download` first.")
    if scheme == "gs" and settings.requester_pays:
        raise JobError(f"{uri}: Lance does not support `requester_pays` on gs://. Copy the tables to your own bucket.")
    return {"s3": _s3, "gs": _gcs, "az": _azure}[scheme](settings) if "://" in uri else dict


def _s3(settings: StorageSpec) -> Options:
    from botocore import UNSIGNED
    from botocore.config import Config
    from botocore.exceptions import NoCredentialsError
    from botocore.session import Session

    session, unsigned = Session(profile=settings.profile), Config(signature_version=UNSIGNED)
    client = session.create_client("s3", endpoint_url=settings.endpoint_url, config=unsigned).meta
    place = {"aws_request_payer": str(settings.requester_pays).lower()}
    if not client.endpoint_url.endswith(".amazonaws.com"):  # on AWS, Lance finds the bucket's region itself
        place |= _endpoint("aws_endpoint", client.endpoint_url) | {"aws_region": client.region_name}
    if settings.anonymous:
        no_keys = {"aws_skip_signature": "true", "aws_access_key_id": _NO_KEY, "aws_secret_access_key": _NO_KEY}
        return lambda: place | no_keys
    credentials = session.get_credentials()

    def options() -> dict[str, str]:
        if credentials is None:
            raise NoCredentialsError
        keys = credentials.get_frozen_credentials()
        token = {"aws_session_token": keys.token} if keys.token else {}
        return place | token | {"aws_access_key_id": keys.access_key, "aws_secret_access_key": keys.secret_key}

    return options


def _gcs(settings: StorageSpec) -> Options:
    """Lance finds Google's application default credentials itself."""
    endpoint = settings.endpoint_url or os.environ.get("STORAGE_EMULATOR_HOST")
    if not (settings.anonymous or endpoint):
        return dict
    place = _endpoint("google_base_url", endpoint) if endpoint else {}
    return lambda: place | {"google_skip_signature": "true", "google_storage_token": _NO_KEY}


def _azure(settings: StorageSpec) -> Options:
    from latentmill.filesystems.azure import account_of

    url, credential = account_of(settings)
    parts = urlsplit(url)
    name = getattr(credential, "account_name", None) or parts.path.strip("/") or parts.netloc.partition(".")[0]
    place = _endpoint("azure_storage_endpoint", url.rstrip("/")) | {"azure_storage_account_name": name}
    if credential is None:
        return lambda: place | {"azure_skip_signature": "true", "azure_storage_token": _NO_KEY}
    if hasattr(credential, "get_token"):
        scope = "https://storage.azure.com/.default"
        return lambda: place | {"azure_storage_token": credential.get_token(scope).token}
    secret = getattr(credential, "account_key", credential)
    return lambda: place | {"azure_storage_sas_key" if "sig=" in secret else "azure_storage_account_key": secret}


def _endpoint(key: str, url: str) -> dict[str, str]:
    return {key: url, "allow_http": str(url.startswith("http://")).lower()}


@contextmanager
def explained(uri: str) -> Iterator[None]:
    """Raise an EpisodeError that names `uri` for whatever its content causes in Lance, even a panic."""
    try:
        yield
    except Error:
        raise
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise_if_machine_fault(error, f"Reading {uri}")
        cause = describe(Exception(_LEFT_OUT.sub("", str(error))))
        if _NOT_THE_DATA.search(str(error)) and "416 Range" not in str(error):
            raise MachineError(f"Reading {uri} failed: {cause}. Check the network and your access.") from None
        raise EpisodeError(f"{uri} is truncated or damaged: {cause}. Copy it again.") from None
