"""The client of `featurestore serve`."""
