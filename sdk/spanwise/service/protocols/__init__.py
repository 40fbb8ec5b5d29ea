"""Each protocol turns its requests into an `Ask`, and updates into its own events. The rest is in the layer below."""
