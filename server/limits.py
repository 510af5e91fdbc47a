"""What one server allows."""

from dataclasses import dataclass

MB = 1_000_000


@dataclass(frozen=True)
class Limits:
    slice_rows: int = 50_000  # of a probe query; downloads are streamed and have no limit
    url_bytes: int = 60_000
    body_bytes: int = 200_000
    request_seconds: float = 120  # a GET that takes longer is answered with a job
    workers: int = 2  # of each pool
    waiting: int = 16  # of each pool
    downloads: int = 8
    completions: int = 64  # choices that are being written, or wait for it
    sql_seconds: float = 10
    sql_memory_bytes: int = 1000 * MB  # beyond the catalog's own
    sql_json_rows: int = 10_000
    sql_json_bytes: int = 8 * MB
    sql_arrow_rows: int = 5_000_000
    sql_arrow_bytes: int = 64 * MB
    cache_bytes: int = 1000 * MB
