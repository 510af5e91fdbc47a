"""Computing answers to probe questions, and caching them."""
