"""The `featurestore` command, and the parts that `ingest`, `analyses` and `server` build their commands from."""
