"""Every setting, each also read from a GAUSSNODE_* variable."""

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt, SecretStr, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

MIB = 2**20


class Limits(BaseSettings):
    """What one request may ask for. Past any of these it gets 413."""

    model_config = SettingsConfigDict(env_prefix="GAUSSNODE_", frozen=True, hide_input_in_errors=True)

    max_body_bytes: PositiveInt = Field(256 * MIB, description="Size of a request body.")
    max_structure_bytes: PositiveInt = Field(
        4 * MIB, description="Size of a body outside its long JSON arrays or packed arrays."
    )
    max_nesting: int = Field(16, ge=8, le=32, description="Depth of lists and objects in a body.")
    max_dimension: PositiveInt = Field(4096, description="Dimension of a Gaussian.")
    max_low_rank_dimension: PositiveInt = Field(
        2**22, description="Dimension of a Gaussian with a `covariance_factor`, where no full matrix is formed."
    )
    max_input_numbers: PositiveInt = Field(2**26, description="Numbers in a request.")
    max_result_numbers: PositiveInt = Field(2**25, description="Numbers in a result.")
    max_work: PositiveFloat = Field(
        2e12, description="Estimated floating-point operations; a core does about 2e10 a second."
    )
    max_scratch_bytes: PositiveInt = Field(2048 * MIB, description="Estimated working memory of a request.")
    max_fit_seconds: PositiveFloat = Field(
        60.0, description="Time for any computation. A model's fit then returns its state."
    )


class Settings(Limits):
    host: str = Field("127.0.0.1", description="Address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="Port to listen on.")
    workers: PositiveInt = Field(1, description="Server processes, each with its own memory budget.")
    threads: PositiveInt | None = Field(
        None, description="Compute threads in each worker. By default, the usable CPUs over the workers."
    )
    gpu: bool = Field(True, description="Use a GPU if CuPy finds one and it passes the start-up check.")
    api_keys: Annotated[tuple[SecretStr, ...], NoDecode] = Field(
        (), description="Comma-separated bearer keys for /v1. With none, /v1 is open."
    )
    memory_budget_bytes: PositiveInt = Field(
        1280 * MIB, description="Memory that the requests in one worker may hold between them."
    )
    max_queue: int = Field(64, ge=0, description="Requests that may wait for each kind of memory, or for a thread.")
    queue_seconds: PositiveFloat = Field(30.0, description="Longest wait before a 503.")
    stall_seconds: PositiveFloat = Field(
        10.0, description="Longest time for the headers, and for each 256 KiB of an upload or download."
    )
    shutdown_seconds: PositiveInt = Field(25, description="Time after SIGTERM for the requests in flight.")
    access_log: bool = Field(True, description="Write one JSON line for each request.")

    @field_validator("api_keys", mode="before")
    @classmethod
    def _split_keys(cls, keys: object) -> object:
        if not isinstance(keys, str):
            return keys
        found = [key for key in map(str.strip, keys.split(",")) if key]
        if keys and not found:
            raise ValueError("holds no key; unset it to serve without keys")
        return found

    @field_validator("port", mode="before")
    @classmethod
    def _ignore_service_link(cls, port: object) -> object:
        """Kubernetes sets GAUSSNODE_PORT to tcp://… in every pod beside a Service named gaussnode."""
        return cls.model_fields["port"].default if str(port).startswith("tcp://") else port
