"""What every stage uses: the array type, and threads, progress and limits."""
