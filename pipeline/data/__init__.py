"""Recorded episodes, read where they lie. `sources.read` is the way in; the other files each know one format."""
