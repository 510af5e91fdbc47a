"""New labels for a stored dataset: from a table, to its rows, to one commit."""
