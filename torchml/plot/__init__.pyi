from .curves import learning_curves as learning_curves
from .images import doubtful_images as doubtful_images
from .images import nearest_images as nearest_images
from .noise import error_against_noise as error_against_noise
from .search import found_images as found_images
from .search import found_rows as found_rows
from .tasks import task_views as task_views
from .tasks import task_weights as task_weights
