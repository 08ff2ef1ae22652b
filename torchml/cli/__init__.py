"""The `torchml` command."""

from torchml.cli.command import main

__all__ = ["main"]
