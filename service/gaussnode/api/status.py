"""The documents of the health and info routes."""

from typing import Literal

from gaussnode.operations.schema import Schema


class Health(Schema):
    status: Literal["ok"]
    """A process that is not well answers 503."""


class EngineInfo(Schema):
    available: bool
    """Whether requests can run on it."""
    reason: str | None = None
    """Why it is absent."""


class EnginesInfo(Schema):
    numpy: EngineInfo
    """The CPU engine."""
    cupy: EngineInfo
    """The GPU engine."""


class Info(Schema):
    version: str
    """The version of the service."""
    engines: EnginesInfo
    """Which engines there are."""
    threads: int
    """The compute threads of this worker."""
    compiling: bool
    """Whether this worker is still loading its kernels. It answers meanwhile, but more slowly."""
    limits: dict[str, int | float]
    """What one request may ask for, by the name of each setting."""
