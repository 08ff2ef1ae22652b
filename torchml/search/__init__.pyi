from .gallery import Gallery as Gallery
from .gallery import Identification as Identification
from .gallery import Neighbors as Neighbors
from .open_set.error_rates import ErrorRates as ErrorRates
from .open_set.error_rates import format_error_rates as format_error_rates
