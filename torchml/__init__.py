"""Deep metric learning with SPD metric layers and Riemannian optimizers."""

import lazy_loader

from torchml.private_api.geoopt_patch import install_geoopt_patch
from torchml.storage import pickles as _pickles

install_geoopt_patch()
# The names that __init__.pyi lists load on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
_pickles.install_import_hook()
