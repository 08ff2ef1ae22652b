"""Turn open-set scores into known or unknown, and class votes into a confidence."""
