"""What torchml relies on in transformers, which it does not import."""

# `from_pretrained` sets this attribute on each loaded tensor, and on each module once it has run
# its own initializer on it.
HF_INITIALIZED_FLAG = "_is_hf_initialized"
