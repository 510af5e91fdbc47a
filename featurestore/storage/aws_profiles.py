"""AWS_PROFILE and ~/.aws, which obstore does not read."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import Any

from featurestore.errors import InputError

_FILES = {"AWS_CONFIG_FILE": "~/.aws/config", "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials"}
_ASK_AGAIN = timedelta(minutes=10)  # botocore renews temporary keys at least this long before they end


def _variable(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


def s3_settings() -> dict[str, Any]:
    """Arguments for obstore's `S3Store`. As in the AWS command line, variables go before the profile."""
    settings: dict[str, Any] = {
        "endpoint": _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
        "region": _variable("AWS_REGION", "AWS_DEFAULT_REGION"),
    }
    named, has_keys = _variable("AWS_PROFILE", "AWS_DEFAULT_PROFILE"), bool(_variable("AWS_ACCESS_KEY_ID"))
    paths = (os.path.expanduser(_variable(name) or usual) for name, usual in _FILES.items())
    if named or (not has_keys and any(map(os.path.isfile, paths))):
        settings = {key: settings.get(key) or value for key, value in _profile(named, has_keys).items()}
    return {key: value for key, value in settings.items() if value}


def _profile(named: str | None, has_keys: bool) -> dict[str, Any]:
    from botocore.session import Session

    with _explained(named):
        session = Session(profile=named, session_vars={"profile": (None, [], None, None)})
        config = session.get_scoped_config()
        services = session.full_config.get("services", {}).get(config.get("services"), {})
        chain = session.get_component("credential_provider")
        for machine_role in ("container-role", "iam-role"):  # obstore finds those itself
            chain.remove(machine_role)
        credentials = None if has_keys else session.get_credentials()
    if named and not has_keys and credentials is None:
        raise InputError(f"The AWS profile {named!r} has no credentials. Add them, or unset AWS_PROFILE.")

    def provide() -> dict[str, Any]:
        with _explained(named):
            keys = credentials.get_frozen_credentials()  # type: ignore[union-attr]
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            "expires_at": datetime.now(UTC) + _ASK_AGAIN,
        }

    if credentials:
        provide()  # an expired sign-in is explained here, not in the middle of a request
    return {
        "endpoint": services.get("s3", {}).get("endpoint_url") or config.get("endpoint_url"),
        "region": config.get("region"),
        "credential_provider": credentials and provide,
    }


@contextmanager
def _explained(named: str | None) -> Iterator[None]:
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        yield
    except (BotoCoreError, ClientError) as error:
        raise InputError(
            f"The AWS profile {named or 'default'!r} cannot be used: {error}. Check AWS_PROFILE and the files "
            "in ~/.aws, or sign in again."
        ) from error
