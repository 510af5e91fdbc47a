"""From a conversation to its prompt, and to where each turn lies in it."""
