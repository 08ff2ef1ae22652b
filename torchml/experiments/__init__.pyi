from .subspace import image_rows as image_rows
from .subspace import subspace_accuracies as subspace_accuracies
from .table1 import table1_errors as table1_errors
