"""`python -m torchml`, which is how `torchrun` starts the command."""

from torchml.cli import main

main()
