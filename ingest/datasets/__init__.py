"""The built-in datasets, and the choice between those and a user's data."""
