"""`featurestore serve`: the HTTP routes and the explorer page. Every number comes from `analyses`."""
