"""The subcommands of `featurestore` that ask probe questions."""
