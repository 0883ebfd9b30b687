"""An eraser as a scikit-learn transformer."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import numpy as np
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from tcrjax import erasers

__all__ = ["ConceptEraser"]

FLOATS = [np.float64, np.float32]


class ConceptEraser(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Erase a concept from features, alone or as a step of a `Pipeline`.

    `fit(X, y)` erases `y`. `fit(X, y, concept=c)` erases `c` and takes `y` as the task to keep,
    which is the form for a pipeline that goes on to predict `y`.

    Args:
        method: a name as for `tcr.fit`, or a function with the erasers' shared signature.
        options: that method's own keyword arguments, such as `{"steps": 400}`.
        random_state: the seed of a random method.

    Attributes:
        eraser_: the fitted `Eraser`, which `tcr.save` takes.

    >>> from sklearn.linear_model import LogisticRegression
    >>> from sklearn.pipeline import Pipeline
    >>> model = Pipeline([("erase", tcr.sklearn.ConceptEraser()), ("clf", LogisticRegression())])
    >>> model.fit(features, task, erase__concept=concept).predict(features).shape
    (200,)
    """

    # With metadata routing on, `concept=` reaches `fit` without a `set_fit_request`.
    __metadata_request__fit = {"concept": True}  # noqa: RUF012

    def __init__(
        self,
        method: str | Callable[..., erasers.Eraser] = "leace",
        options: Mapping[str, Any] | None = None,
        random_state: Any = 0,
    ) -> None:
        self.method, self.options, self.random_state = method, options, random_state

    def fit(self, X: Any, y: Any = None, concept: Any = None, sample_weight: Any = None) -> Self:
        method: Any = self.method
        options = self.options or {}
        if not callable(method):
            plan = erasers.plan_of(method)
            # Arguments such as `then` or `given` are no options, and go to the first method.
            passed = {name: options[name] for name in options if name in plan[0].defaults}
            erasers.check_options(dict.fromkeys(options.keys() - passed.keys()), plan)
            method, options = plan.function(options), passed
        if y is None and concept is None:
            raise ValueError(
                "ConceptEraser requires y to be passed, but the target y is None. Pass the labels "
                "to erase as `y`, or as `concept=`."
            )
        if sample_weight is not None and not np.asarray(sample_weight).any():
            raise ValueError("Every `sample_weight` is zero. Give some rows a positive weight.")
        X = validate_data(self, X, dtype=FLOATS, ensure_min_samples=2)
        concept, task = (y, None) if concept is None else (concept, y)
        key = jax.random.key(check_random_state(self.random_state).randint(2**31 - 1))
        with jax.enable_x64(X.dtype == np.float64):
            options = {"task": task, "weights": sample_weight, "key": key, **options}
            # On the host, float64 parameters stay so when they are copied outside this context.
            self.eraser_ = jax.device_get(method(X, concept, **options))
            self._n_features_out = jax.eval_shape(self.eraser_, X).shape[1]
        return self

    def transform(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        X = validate_data(self, X, dtype=FLOATS, reset=False)
        with jax.enable_x64(X.dtype == np.float64):
            return np.array(self.eraser_(X))

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The input's names, unless the method changes the width."""
        names = super().get_feature_names_out(input_features)
        if len(names) == self._n_features_out:
            return names
        return np.array([f"concepteraser{index}" for index in range(self._n_features_out)], object)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
