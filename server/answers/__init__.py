"""Computing answers to probe queries, and caching them."""
