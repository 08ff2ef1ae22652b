"""Every use of a dependency's private interface, one module for each library.

`tests/private_api` pins the behavior of each, so an upgrade that changes one fails there first.
"""
