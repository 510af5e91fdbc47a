"""A saved probe on new text: what the text is, which of its tokens are read, and scoring while it is written."""
