"""From a response and its references to a label."""
