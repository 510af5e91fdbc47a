"""A saved probe on new text.

`reader` knows how the probe's training rows were read, and `inputs` puts new text into their layout. `batch` scores
finished text by ingest's own code. A `drafts.Draft` is text that grows by a token at a time, which `live` scores
in our decoder and `watch` in transformers' `generate`. `records` and `results` hold the scores.
`served` answers conversations for a server: each reply is a `completion` under all of its model's probes.
"""
