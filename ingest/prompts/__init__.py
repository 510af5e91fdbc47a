"""From chains to prompts, tokens and the rows to read, before any weights are loaded."""
