"""AWS_PROFILE and ~/.aws, which obstore does not read and botocore does."""

from __future__ import annotations

import os
from datetime import UTC, datetime, timedelta
from typing import Any

from featurestore.errors import InputError

_ASK_AGAIN = timedelta(minutes=10)  # botocore renews temporary keys at least this long before they end


def _variable(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


def s3_settings() -> dict[str, Any]:
    """Arguments for obstore's `S3Store`. As in the AWS command line, variables go before the profile."""
    settings: dict[str, Any] = {
        "endpoint": _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
        "region": _variable("AWS_REGION", "AWS_DEFAULT_REGION"),
    }
    named = _variable("AWS_PROFILE", "AWS_DEFAULT_PROFILE")
    if named or not _variable("AWS_ACCESS_KEY_ID"):
        settings = {key: settings.get(key) or value for key, value in _profile(named).items()}
    return {key: value for key, value in settings.items() if value}


def _profile(named: str | None) -> dict[str, Any]:
    from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError
    from botocore.session import Session

    def provide() -> dict[str, Any]:
        keys = credentials.get_frozen_credentials()
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            "expires_at": datetime.now(UTC) + _ASK_AGAIN,
        }

    try:
        session = Session()
        config = session.get_scoped_config()
        for machine_role in ("container-role", "iam-role"):  # obstore finds those itself
            session.get_component("credential_provider").remove(machine_role)
        if credentials := session.get_credentials():
            provide()  # an expired sign-in is explained here, not in the middle of a request
        elif named:
            raise NoCredentialsError
    except (BotoCoreError, ClientError) as error:
        raise InputError(
            f"The AWS profile {named or 'default'!r} cannot be used: {error}. Check AWS_PROFILE and the files "
            "in ~/.aws, or sign in again."
        ) from error
    services = session.full_config.get("services", {}).get(config.get("services"), {})
    return {
        "endpoint": services.get("s3", {}).get("endpoint_url") or config.get("endpoint_url"),
        "region": config.get("region"),
        "credential_provider": credentials and provide,
    }
