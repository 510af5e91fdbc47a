"""Reading a store as of one commit: its catalog, its slices and exports."""
