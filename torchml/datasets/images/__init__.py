"""Image datasets: the manifest, decoding, deduplication and splitting."""
