"""The release, which saved files record and cache keys include."""

__version__ = "0.4.0"
