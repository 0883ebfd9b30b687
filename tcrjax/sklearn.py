"""An eraser as a scikit-learn transformer."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import numpy as np
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from tcrjax import erasers, search
from tcrjax.core import check_aligned
from tcrjax.frames import Encoding, from_frame, is_frame
from tcrjax.wording import titled_summary

__all__ = ["ConceptEraser"]

FLOATS = [np.float64, np.float32]
MEND = (
    "Pass `concept=`, which in a pipeline is `STEP__concept=` unless metadata routing is enabled."
)


class ConceptEraser(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Erase a concept from features, alone or as a step of a `Pipeline`.

    `fit(X, y, concept=c)` erases `c` and takes `y` as the task to keep. By default it erases
    until fresh attackers fail on held-out rows, and raises if it cannot show that they do. A data
    frame may have text columns.

    Args:
        method: a name as for `tcr.fit`, or a function with the erasers' shared signature.
        options: that method's own keyword arguments, such as `{"steps": 400}`. Those of "auto"
            are `tcr.fit`'s, such as `max_leakage` and `source`.
        random_state: the seed of a random method.
        erase_y: whether `fit` without a concept may erase `y`, which in a pipeline is the target.

    Attributes:
        eraser_: the fitted `Eraser`, which `tcr.save` takes. If it adds noise, keep it as you
            would a key, and any pickle of this step too.

    >>> from sklearn.linear_model import LogisticRegression
    >>> from sklearn.pipeline import Pipeline
    >>> step = tcr.sklearn.ConceptEraser("leace")  # the default needs thousands of rows
    >>> model = Pipeline([("erase", step), ("clf", LogisticRegression())])
    >>> model.fit(features, task, erase__concept=concept).predict(features).shape
    (200,)
    """

    # With metadata routing on, `concept=` reaches `fit` without a `set_fit_request`.
    __metadata_request__fit = {"concept": True}  # noqa: RUF012

    # What one that was pickled before these existed lacks.
    erase_y: bool = False
    _encoding: Encoding | None = None

    def __init__(
        self,
        method: str | Callable[..., erasers.Eraser] = erasers.AUTO,
        options: Mapping[str, Any] | None = None,
        random_state: Any = 0,
        erase_y: bool = False,
    ) -> None:
        self.method, self.options, self.random_state = method, options, random_state
        self.erase_y = erase_y

    def fit(
        self,
        X: Any,
        y: Any = None,
        concept: Any = None,
        sample_weight: Any = None,
        secret: Any = None,
    ) -> Self:
        method: Any = self.method
        options = self.options or {}
        if "secret" in options:
            raise ValueError("A step's `options` are printed. Pass `secret=` to `fit` instead.")
        if method == erasers.AUTO:
            method = _within_budget
        elif not callable(method):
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
        check_aligned(X=X, y=y, concept=concept, sample_weight=sample_weight, options=options)
        X, encoding = self._features(X, None, reset=True, ensure_min_samples=2)
        if concept is None and not self.erase_y:
            raise ValueError(
                "ConceptEraser got no concept, and `y` is what a pipeline is to predict. "
                f"{MEND} If `y` is the concept, set `erase_y=True`."
            )
        concept, task = (y, None) if concept is None else (concept, y)
        key = jax.random.key(check_random_state(self.random_state).randint(2**31 - 1))
        with jax.enable_x64(X.dtype == np.float64):
            options = {"task": task, "weights": sample_weight, "key": key, **options}
            options |= {} if secret is None else {"secret": secret}
            # On the host, float64 parameters stay so when they are copied outside this context.
            self.eraser_ = jax.device_get(method(X, concept, **options))
            self._encoding = encoding
            if isinstance(self.eraser_, erasers.Eraser):
                self.eraser_ = self.eraser_.with_encoding(encoding)
            self._n_features_out = jax.eval_shape(self.eraser_, X).shape[1]
        return self

    def transform(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        X = self._features(X, self._encoding, reset=False)[0]
        with jax.enable_x64(X.dtype == np.float64):
            return np.array(self.eraser_(X))

    def _features(
        self, X: Any, encoding: Encoding | None, reset: bool, **checks: Any
    ) -> tuple[np.ndarray, Encoding | None]:
        """Names and width are checked as scikit-learn does, before any text is encoded."""
        text = encoding is not None and encoding.has_text
        # It checks only names that are text, so numbered columns must be matched here.
        known = encoding and hasattr(X, "loc") and set(map(str, X)) == set(encoding.inputs)
        if is_frame(X) and (reset or text or known):
            validate_data(self, X, reset=reset, skip_check_array=True)
            rows, encoding = from_frame(X, encoding)
            return check_array(rows, dtype=FLOATS, estimator=self, **checks), encoding
        if text:
            raise ValueError("ConceptEraser was fitted on a table with text. Pass a data frame.")
        rows = validate_data(self, X, reset=reset, dtype=FLOATS, accept_sparse="csr", **checks)
        return rows.toarray() if issparse(rows) else rows, encoding

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The input's names, with `NAME=CATEGORY` for text, unless the method changes the width."""
        names = super().get_feature_names_out(input_features)
        if self._encoding and (self._encoding.has_text or len(self._encoding.outputs) > len(names)):
            names = np.array(self._encoding.outputs, object)
        if len(names) == self._n_features_out:
            return names
        return np.array([f"concepteraser{index}" for index in range(self._n_features_out)], object)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _within_budget(features: Any, concept: Any, **arguments: Any) -> erasers.Eraser:
    found = search.fit(erasers.AUTO, features, concept, **arguments)
    if not found.met:
        card = found.scorecard
        keep = "fit it with `tcr.fit`"
        lines = erasers.first_screen(
            found, titled_summary(card), card.within_text, lambda missed: keep
        )
        raise ValueError(" ".join(lines))
    return found.eraser
