"""The image pipeline: decoding, caches, feature extraction and fine-tuning."""
