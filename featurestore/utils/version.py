"""This release's version, and those of its libraries."""

__version__ = "0.3.0"


def versions(*packages: str) -> dict[str, str]:
    from importlib.metadata import version

    return {"featurestore": __version__, **{name: version(name) for name in packages}}
