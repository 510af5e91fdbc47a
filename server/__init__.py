"""`featurestore serve`: the HTTP routes and the explorer page. Every figure comes from `analyses`."""
