"""The answers that a store has given: recording them, listing them, and reading them from results and plots."""
