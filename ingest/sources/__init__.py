"""Where chains come from: built-in datasets, and users' files and tables."""
