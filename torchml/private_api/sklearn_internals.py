"""scikit-learn's validation of constructor parameters, which has no public equivalent."""

from sklearn.utils._param_validation import Interval, StrOptions, validate_parameter_constraints

__all__ = ["Interval", "StrOptions", "validate_parameter_constraints"]
