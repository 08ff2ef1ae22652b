"""pandas' file opener, which decompresses by suffix as `read_csv` does."""

from pandas.io.common import get_handle

__all__ = ["get_handle"]
