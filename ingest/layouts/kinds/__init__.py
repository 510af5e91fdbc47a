"""The layouts that `registry.LAYOUTS` lists: each way in which a table's columns hold chains."""
