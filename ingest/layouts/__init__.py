"""From rows to chains."""
