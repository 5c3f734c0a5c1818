"""Give Lance the source's credentials, and classify its errors."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from latentmill.core.errors import EpisodeError, Error, JobError, MachineError, describe, raise_if_machine_fault
from latentmill.core.storage_spec import StorageSpec

# Lance raises the same exceptions for a damaged file as for a failed request, so only their text tells them apart.
_NOT_THE_DATA = re.compile(r"Generic (S3|GCS|MicrosoftAzure) error|The operation lacked|os error (?!2[012]?\))")
_SOURCE_LINE = re.compile(r",? (location: )?\S+\.rs:\d+:\d+")


class Access:
    """Lance makes its own requests. Its options must make it reach what the listing reached, as the same user."""

    def __init__(self, settings: StorageSpec) -> None:
        self._settings = settings

    def options(self, uri: str) -> dict[str, str]:
        if uri.startswith("hf://"):
            raise JobError(f"{uri}: Lance tables on the Hub are not supported. Download them with `hf download` first.")
        return self._s3_options() if uri.startswith("s3://") else {}

    def _s3_options(self) -> dict[str, str]:
        credentials, client = self._s3
        options = {"aws_request_payer": str(self._settings.requester_pays).lower()}
        if not (endpoint := client.endpoint_url).endswith(".amazonaws.com"):  # on AWS, Lance finds the bucket's region
            options |= {"aws_endpoint": endpoint, "aws_region": client.region_name}
            options |= {"allow_http": str(endpoint.startswith("http://")).lower()}
        if credentials is None:  # given no keys at all, Lance would search for some
            return options | {"aws_skip_signature": "true", "aws_access_key_id": "-", "aws_secret_access_key": "-"}
        keys = credentials.get_frozen_credentials()  # this renews temporary ones
        options |= {"aws_access_key_id": keys.access_key, "aws_secret_access_key": keys.secret_key}
        return options | ({"aws_session_token": keys.token} if keys.token else {})

    @cached_property
    def _s3(self) -> tuple[Any, Any]:
        """The credentials, and the endpoint and region, as botocore finds them in the environment and the profile."""
        from botocore import UNSIGNED
        from botocore.config import Config
        from botocore.session import Session

        session, unsigned = Session(profile=self._settings.profile), Config(signature_version=UNSIGNED)
        client = session.create_client("s3", endpoint_url=self._settings.endpoint_url, config=unsigned)
        return None if self._settings.anonymous else session.get_credentials(), client.meta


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
        cause = describe(Exception(_SOURCE_LINE.sub("", str(error))))
        if _NOT_THE_DATA.search(str(error)) and "416 Range" not in str(error):
            raise MachineError(f"Reading {uri} failed: {cause}. Check the network and your access.") from None
        raise EpisodeError(f"{uri} is truncated or damaged: {cause}. Copy it again.") from None
