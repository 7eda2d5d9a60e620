"""Image collections, decoding, region sampling and batch sampling."""
