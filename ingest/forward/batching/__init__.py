"""How the decoder's rows share passes and memory."""
