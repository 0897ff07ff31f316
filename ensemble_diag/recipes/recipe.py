"""The public `Recipe` class, with which users apply, extend, save and export a blend.

The methods are documented here, but delegate their work to the other modules. Modules that need
more than NumPy are imported inside the methods that use them.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ensemble_diag._atomic_write import replacing, write_text
from ensemble_diag.poolings import Pooling, is_built_in
from ensemble_diag.recipes import adjustments, display, files, running
from ensemble_diag.recipes.base import BaseRecipe
from ensemble_diag.recipes.inputs import by_member, is_labelled, warn_if_overruled
from ensemble_diag.scores.conversion import Kind, check_kind

if TYPE_CHECKING:
    import xarray as xr

    from ensemble_diag.recipes.classifier import RecipeClassifier
    from ensemble_diag.recipes.model_costs import Cost
    from ensemble_diag.store import StoreLike


@dataclass(frozen=True, eq=False, kw_only=True)
class Recipe(BaseRecipe):
    """A blend of models that is ready to serve, as chosen by `select`.

    Its probabilities are `softmax(l / temperature + offsets)`, where l is the members' pooled
    log-probabilities. A recipe never changes: each `with_` method returns a new one.

    Attributes
    ----------
    members, weights, pooling
        The models, their weights, and how they are pooled. If `pooling` is "stack", `weights` only
        summarises how much each member counts.
    parts
        For a stack, the coefficients of the regressions whose mixture is l.
    temperature, offsets
        The temperature, and a number that is added to the score of each class.
    classes, labels
        The class names. If the classes have no names and their labels did not count from 0, `labels` holds
        the labels that `predict` returns.
    label_type
        "int", "float" or "bool" if `predict` converts the class names to that type, and None for text.
    positive_class, positive_source
        The positive class of a binary recipe, as in `LogitStore.positive_class`, and how it was chosen:
        "option", "column", "name" or "position". Both are None if there are more than two classes. They are
        also None in a recipe of an older format, whose positive class is the second one.
    class_mix
        The share of each class among the examples that the recipe is for, or None if that is unknown.
    class_mix_examples
        The effective number of examples from which `class_mix` was estimated, or None if it is a declared
        target prior.
    recalibration
        None, unless the fit split showed that the probabilities q favour some classes. It then holds the
        `power` and `bias` with which `softmax(power * log(q) + bias)` is calibrated. Only `with_prior` and
        `estimate_prior` apply it.
    fit, scores, note
        The split that the recipe was chosen on, a DataFrame of its cross-fitted scores there beside those
        of its rivals, and a description of what was chosen.
    readings
        How each member's scores were interpreted during fitting. New scores are read in the same way.
    sets, abstention, operating_point
        The thresholds that `with_sets`, `with_abstention` and `with_threshold` fitted, as dicts. The entry
        `void` of each is None, or says why it has no guarantee.
    cost_matrix
        The (true, predicted) costs that `with_cost_matrix` was given, in the order of `classes`.
    cascade
        What `with_cascade` fitted, as a dict with the `stages`, the `mean_cost` of an example, the share of
        held-out predictions that `changed`, their `scores`, and `void`.
    rivals
        The best single model and the plain average as `select` fitted them, for `compare` to use.

    Examples
    --------
    >>> store = ed.demo_store().sel(loss="balanced-softmax", seed=[0, 1])
    >>> recipe = ed.select(store, fit="val", method="greedy", steps=2)
    >>> recipe.members
    ['balanced-softmax-seed0', 'balanced-softmax-seed1']
    """

    def apply(self, scores: Any, *, kind: Kind = "auto") -> np.ndarray:
        """Blend the members' scores into probabilities.

        A row's result depends on that row alone. A bad row raises a `ValueError` that names its model.

        Parameters
        ----------
        scores : dict or array
            A dict of model name to scores, in which other models are ignored, or a stack in the order of
            `members`. An array's columns are in the order of `classes`. Those of a table are matched by
            name, and so is a dict of class to score, or a list of such dicts.
        kind : str or dict, default "auto"
            A dict of model name to kind, for members whose kind of scores has changed since the recipe was
            fitted, or one kind for all members.

        Returns
        -------
        numpy.ndarray
            Probabilities, with a row for each example and a column for each of `classes`.

        Examples
        --------
        >>> store = ed.LogitStore.from_arrays({"a": [0.1, 0.6, 0.4, 0.8] * 5}, [0, 0, 1, 1] * 5, split="val")
        >>> recipe = ed.select(store, method="greedy")
        >>> recipe.apply({"a": [0.1, 0.5, 0.9]}).shape
        (3, 2)
        """
        return self._applied(scores, kind)[0]

    def predict(self, scores: Any, *, kind: Kind = "auto") -> np.ndarray:
        """Predict each example's class: the most probable, unless the recipe has a threshold or costs.

        Parameters
        ----------
        scores : dict or array
            The members' scores, in any form that `apply` takes.
        kind : str or dict, default "auto"
            The kind of the scores, as in `apply`.

        Returns
        -------
        numpy.ndarray
            Each example's class, as an integer or boolean if the labels had that type, and otherwise by name.
            If the classes have names and the labels were their numbers, the names are returned.

        Examples
        --------
        >>> store = ed.LogitStore.from_arrays({"a": [0.1, 0.6, 0.4, 0.8] * 5}, [0, 0, 1, 1] * 5, split="val")
        >>> recipe = ed.select(store, method="greedy")
        >>> recipe.predict({"a": [0.1, 0.9]}).tolist()
        [0, 1]
        """
        probabilities, classes = self._applied(scores, kind)
        labels = self._labels if classes == self.classes else np.array(classes)
        return labels[self._predicted(probabilities)]

    def predict_proba(
        self, scores: StoreLike | Mapping[str, Any], *, kind: Kind = "auto", split: str | None = None
    ) -> xr.DataArray:
        """Blend the members' scores into probabilities that carry example ids and class names.

        Parameters
        ----------
        scores : LogitStore, path or dict
            A store that holds the members, or a dict of model name to scores, which is read as in `apply`.
            It may also be a glob such as ``"new/*"``, of which only the members' files are read.
        kind : str or dict, default "auto"
            The kind of the scores in a dict or in files, as in `apply`.
        split : str, optional
            The split of the store to predict.

        Returns
        -------
        xarray.DataArray
            Probabilities, with the dimensions `example` and `class`.

        Examples
        --------
        >>> store = ed.demo_store().sel(loss="balanced-softmax", seed=[0, 1])
        >>> recipe = ed.select(store, fit="val", method="greedy", steps=2)
        >>> recipe.predict_proba(store, split="test").shape
        (5000, 10)
        """
        import xarray as xr

        from ensemble_diag.recipes import labelled

        if isinstance(scores, str | os.PathLike) and "*" in str(scores) and not Path(scores).exists():
            return labelled.of_files(self, [scores], split or "test", {"kind": kind})
        self._check_kind(kind, scores)
        if isinstance(scores, xr.Dataset) or not isinstance(scores, Mapping):
            return labelled.of_store(self, scores, split)
        return labelled.of_objects(self, by_member(scores, self.members), kind, split or "test")

    def run(
        self,
        models: Mapping[str, Callable[[Any], Any]],
        inputs: Any,
        *,
        kind: Kind = "auto",
        outputs: str | Sequence[str] = "probabilities",
    ) -> Any:
        """Run the models on a batch of inputs, and blend their scores.

        With a cascade, each model is called at most once, on only the rows that have not exited. The result
        is what `apply` would give from all the members' scores.

        Parameters
        ----------
        models : dict
            For each member's name, a function from a batch of inputs to its scores, in any form that `apply`
            takes. A model that raises, or returns the wrong number of rows, is named in a `ValueError`.
        inputs : array, tensor, table, list or dict
            The batch, with an example in each row. A dict holds several of these with the same number of
            rows. A model is given the remaining rows in the same kind of container.
        kind : str or dict, default "auto"
            The kind of scores, as in `apply`.
        outputs : str or list of str, default "probabilities"
            What to return: "probabilities", "label" as `predict` gives it, "prediction_set" as `predict_set`
            does, "answered" as `answers` does, or "stage", at which each example left the cascade, counting
            from 0. The outputs of `to_onnx` have the same names.

        Returns
        -------
        numpy.ndarray or dict
            The output, with a row for each input. For a list of outputs, a dict of these by name.

        Examples
        --------
        >>> store = ed.LogitStore.from_arrays({"a": [0.1, 0.6, 0.4, 0.8] * 5}, [0, 0, 1, 1] * 5, split="val")
        >>> recipe = ed.select(store, method="greedy")
        >>> recipe.run({"a": lambda x: x / 10}, np.array([1, 9]), outputs="label").tolist()
        [0, 1]
        """
        if kind != "auto":
            self._check_kind(kind, models)
        return running.run(self, models, inputs, kind, outputs)

    def with_cascade(
        self,
        store: StoreLike,
        *,
        cost: Cost = None,
        max_change: float = 0.01,
        fit: str | None = None,
        one_per_group: bool = False,
        seed: int = 0,
    ) -> Self:
        """Fit an order of members and exit rules, so that most examples need only the first few members.

        After each stage, a regression estimates the whole recipe's probabilities from the members so far,
        and an example leaves if that estimate is far enough from predicting another class. The order and the
        regressions are fitted on the recipe's own split. The exit rules are then loosened step by step for
        as long as `BinomialCDF(changes; n, max_change) <= 0.05` on n held-out examples, and the share of
        changes, averaged over the predicted classes, stays within `max_change` too.

        `run` skips the members that an example does not need, and `apply` gives the same result from all the
        members' scores. Any threshold, sets and abstention are fitted again on the cascade's output. Call
        this after `with_prior`, `with_threshold` and `with_cost_matrix`, which change the predictions and so
        void its guarantee.

        A cascade can only use the recipe's members, and `select` ignores cost by default, so it may have
        dropped the cheap models. If costs differ, first look at `frontier(store, cost=...)`, or choose the
        recipe with `select(store, budget=..., cost=...)`. A blend of cheap models may beat this cascade.

        Parameters
        ----------
        store : LogitStore or path
            The members' predictions on held-out examples and, if possible, on the recipe's own split.
            Without that split, a third of the held-out examples are used to choose the stages.
        cost : str, dict or Series, optional
            What it costs to run each member on an example: a meta column, or a number for each name. By
            default each costs 1.
        max_change : float, default 0.01
            The largest share of predictions that may differ from the whole recipe's, with 95% confidence.
            This requires at least `3 / max_change` held-out examples.
        fit : str, optional
            The held-out split. By default it is a held-out, validation or test split that the recipe was not
            chosen on.
        one_per_group : bool, default False
            Whether to test on one random example from each group, as the guarantee needs for grouped data.
        seed : int, default 0
            The seed for any subsampling of the examples.

        Returns
        -------
        Recipe
            A copy with `cascade`. Printing it shows the stages, the mean cost and the held-out scores. Where
            the guarantee does not hold, there is a warning, and `cascade["void"]` says why.

        References
        ----------
        Wang et al. (2022), Wisdom of Committees: An Overlooked Approach to Faster and More Accurate Models.

        Examples
        --------
        >>> rng = np.random.default_rng(0)
        >>> y = rng.integers(3, size=3000)
        >>> logits = 4 * np.eye(3)[y] + rng.normal(size=(3000, 3)) + rng.normal(size=(4, 3000, 3))
        >>> store = ed.LogitStore.from_arrays(logits, y, split="val").hold_out("val")
        >>> recipe = ed.select(store, method="greedy").with_cascade(store)
        >>> recipe.cascade["mean_cost"] < 2 < len(recipe.members)
        True
        """
        from ensemble_diag.recipes.cascade_fitting import with_cascade

        return with_cascade(self, store, cost, max_change, fit=fit, one_per_group=one_per_group, seed=seed)

    def with_threshold(
        self,
        store: StoreLike,
        *,
        recall: float | None = None,
        precision: float | None = None,
        false_positive_rate: float | None = None,
        fit: str | None = None,
        one_per_group: bool = False,
        seed: int = 0,
    ) -> Self:
        """Fit the decision threshold of a binary recipe, to meet a target for one rate.

        The target is met with 95% confidence. For a recall of r with n positive examples, the threshold is
        their k-th smallest score, for the largest k with `BinomialCDF(k - 1; n, 1 - r) <= 0.05`. The false
        positive rate is bounded in the same way on the negatives. For precision, it is the lowest of twenty
        thresholds whose Clopper-Pearson lower bound, at the level 0.05 / 20, meets the target.

        `predict`, `to_sklearn` and the metrics of the confusion matrix follow the threshold, and `apply` is
        unchanged. Where the guarantee does not hold, there is a warning, and `operating_point["void"]` says
        why. If there are too few examples, a `ValueError` says how many it would take.

        Parameters
        ----------
        store : LogitStore or path
            The members' predictions on labelled, held-out examples.
        recall, precision, false_positive_rate : float, optional
            The minimum recall, the minimum precision, or the maximum false positive rate. Give exactly one.
        fit : str, optional
            The split on which to fit. By default it is a held-out, validation or test split that the recipe
            was not chosen on.
        one_per_group : bool, default False
            Whether to fit on one random example from each group, as the guarantee needs for grouped data.
        seed : int, default 0
            The seed for any subsampling of the examples.

        Returns
        -------
        Recipe
            A copy with the threshold, and its rates on the held-out examples, in `operating_point`.

        References
        ----------
        Tong, Feng and Li (2018), Neyman-Pearson classification algorithms and NP receiver operating
        characteristics.

        Examples
        --------
        >>> rng = np.random.default_rng(0)
        >>> y = rng.random(2000) < 0.1
        >>> store = ed.LogitStore.from_arrays({"a": rng.normal(4 * y - 4, 2)}, y, split="val").hold_out("val")
        >>> recipe = ed.select(store, method="greedy").with_threshold(store, recall=0.9)
        >>> recipe.operating_point["recall"] > 0.9
        True
        """
        from ensemble_diag.recipes.operating_point import fitted_operating_point

        self._check_one_rule("cost_matrix")
        targets = {"recall": recall, "precision": precision, "false_positive_rate": false_positive_rate}
        point = fitted_operating_point(self, store, targets, fit=fit, one_per_group=one_per_group, seed=seed)
        return self._with_rule(operating_point=point)

    def with_cost_matrix(self, matrix: Any) -> Self:
        """Predict the class with the least expected cost, `argmin_j sum_c q[c] matrix[c, j]`.

        `predict`, `to_sklearn` and the metrics of the confusion matrix follow this rule, and `apply` is
        unchanged. The rule is only as good as the calibration of the probabilities q.

        Parameters
        ----------
        matrix : array, DataFrame or dict
            The cost of each prediction, with a row for each true class and a column for each predicted class.
            An array is in the order of `classes`. A table, or a dict of dicts, is matched by class name.

        Returns
        -------
        Recipe
            A copy with the costs in `cost_matrix`.

        References
        ----------
        Elkan (2001), The foundations of cost-sensitive learning.

        Examples
        --------
        >>> store = ed.LogitStore.from_arrays({"a": [0.1, 0.6, 0.4, 0.8] * 5}, [0, 0, 1, 1] * 5, split="val")
        >>> recipe = ed.select(store, method="greedy")
        >>> recipe.with_cost_matrix([[0, 1], [20, 0]]).predict({"a": [0.001, 0.3]}).tolist()
        [0, 1]
        """
        return adjustments.with_cost_matrix(self, matrix)

    def estimate_prior(self, scores: Any, *, kind: Kind = "auto", split: str | None = None) -> np.ndarray:
        """Estimate the class mix of an unlabelled batch, to pass to `with_prior`.

        It assumes that only the mix has changed, and not the examples of each class. EM finds the mix of
        maximum likelihood: it moves the probabilities to the current estimate, takes their mean as the next,
        and repeats. With C classes and the likelihood ratio statistic G against `class_mix`, the result is
        then shrunk towards `class_mix` by the share `min(1, (C - 1) / G)`, which is what chance explains.
        There is a warning if the batch is too small to tell.

        Parameters
        ----------
        scores : dict, array or LogitStore
            The members' scores, in any form that `apply` or `predict_proba` takes.
        kind : str or dict, default "auto"
            The kind of the scores, as in `apply`.
        split : str, optional
            The split to use, if `scores` is a store. Its labels are ignored.

        Returns
        -------
        numpy.ndarray
            The share of each of `classes`.

        References
        ----------
        Saerens, Latinne and Decaestecker (2002), Adjusting the outputs of a classifier to new a priori
        probabilities. Alexandari, Kundaje and Shrikumar (2020), Maximum likelihood with bias-corrected
        calibration is hard-to-beat at label shift adaptation.

        Examples
        --------
        >>> store = ed.demo_store().sel(loss="balanced-softmax", seed=[0, 1])
        >>> recipe = ed.select(store, fit="val", method="greedy", steps=2)
        >>> test = store.to_xarray("test").sel(model=recipe.members)
        >>> batch = test["logits"].values[:, test["labels"] < 2]
        >>> recipe.estimate_prior(batch).round(1)[:4].tolist()
        [0.5, 0.5, 0.0, 0.0]
        """
        if split is not None or isinstance(scores, str | os.PathLike) or hasattr(scores, "sel"):
            probabilities = self.predict_proba(scores, kind=kind, split=split).to_numpy()
        else:
            probabilities = self.apply(scores, kind=kind)
        return adjustments.estimated_prior(self, probabilities)

    def with_prior(self, prior: Any) -> Self:
        """Move the probabilities q to another class mix, by Bayes' rule: `q * prior / class_mix`, normalised.

        If the recipe has a `recalibration`, that is applied to q first. A threshold from
        `with_threshold` moves with the probabilities, so its predictions stay the same, and a guarantee for
        the recall or the false positive rate still holds, unless there is a cascade. Every other guarantee is
        voided, with a warning.

        Parameters
        ----------
        prior : "uniform", array or dict
            The share or count of each class, in the order of `classes` or by name. A class with a share of 0
            gets probability 0.

        Returns
        -------
        Recipe
            A copy with new `offsets`, and with `prior` as its `class_mix`.

        Examples
        --------
        >>> store = ed.LogitStore.from_arrays({"a": [0.1, 0.6, 0.4, 0.8] * 5}, [0, 0, 1, 1] * 5, split="val")
        >>> recipe = ed.select(store, method="greedy")
        >>> recipe.with_prior([0.9, 0.1]).apply({"a": [0.5]}).round(2)
        array([[0.9, 0.1]])
        """
        return adjustments.with_prior(self, prior)

    def with_sets(
        self,
        store: StoreLike,
        *,
        alpha: float = 0.1,
        by_class: bool | None = None,
        fit: str | None = None,
        one_per_group: bool = False,
        seed: int = 0,
    ) -> Self:
        """Fit split conformal prediction sets on held-out examples, for `predict_set`.

        With n examples, a class is in a set if its probability reaches the `floor(alpha (n + 1))`-th smallest
        probability of a true class. The guarantee is for the recipe's `class_mix`. Where it does not hold,
        there is a warning, and `sets["void"]` says why.

        If the recipe has a threshold or a cost matrix, a set also always holds the class that `predict`
        gives, which can only raise the coverage.

        Parameters
        ----------
        store : LogitStore or path
            The members' predictions on labelled, held-out examples.
        alpha : float, default 0.1
            The allowed probability that a set misses the true class.
        by_class : bool, optional
            Whether to fit a threshold for each class, so that the guarantee holds for each of them. That is
            the default for a recipe with a threshold or a cost matrix. Otherwise the default is one
            threshold, with a warning if some class gets less than half of the coverage that was asked for.
        fit : str, optional
            The split on which to fit. By default it is a held-out, validation or test split that the recipe
            was not chosen on.
        one_per_group : bool, default False
            Whether to fit on one random example from each group, as the guarantee needs for grouped data.
        seed : int, default 0
            The seed for any subsampling of the examples.

        Returns
        -------
        Recipe
            A copy with the thresholds in `sets`.

        References
        ----------
        Sadinle, Lei and Wasserman (2019), Least ambiguous set-valued classifiers with bounded error levels.

        Examples
        --------
        >>> store = ed.demo_store().sel(loss="balanced-softmax", seed=[0, 1])
        >>> recipe = ed.select(store, fit="val", method="greedy", steps=2)
        >>> recipe.with_sets(store, alpha=0.1, fit="test").sets["n_examples"]
        5000
        """
        from ensemble_diag.recipes.guarantees import fitted_sets

        sets = fitted_sets(self, store, alpha, by_class, fit=fit, one_per_group=one_per_group, seed=seed)
        return self._replace(sets=sets)

    def with_abstention(
        self,
        store: StoreLike,
        *,
        max_error: float,
        fit: str | None = None,
        one_per_group: bool = False,
        seed: int = 0,
    ) -> Self:
        """Fit the confidence below which the recipe refuses to answer, for `answers`.

        Of twenty candidate thresholds, it takes the lowest whose Clopper-Pearson upper bound on the error,
        at the level 0.05 / 20, is within `max_error`. The confidence is the probability of the class that
        `predict` gives. The guarantee is for the recipe's `class_mix`. Where it does not hold, there is a
        warning, and `abstention["void"]` says why.

        Parameters
        ----------
        store : LogitStore or path
            The members' predictions on labelled, held-out examples.
        max_error : float
            The largest allowed error rate among the answered examples, met with 95% confidence.
        fit : str, optional
            The split on which to fit. By default it is a held-out, validation or test split that the recipe
            was not chosen on.
        one_per_group : bool, default False
            Whether to fit on one random example from each group, as the guarantee needs for grouped data.
        seed : int, default 0
            The seed for any subsampling of the examples.

        Returns
        -------
        Recipe
            A copy with the threshold in `abstention`.

        References
        ----------
        Geifman and El-Yaniv (2017), Selective classification for deep neural networks.

        Examples
        --------
        >>> store = ed.demo_store().sel(loss="balanced-softmax", seed=[0, 1])
        >>> recipe = ed.select(store, fit="val", method="greedy", steps=2)
        >>> recipe.with_abstention(store, max_error=0.05, fit="test").abstention["threshold"] > 0.5
        True
        """
        from ensemble_diag.recipes.guarantees import fitted_abstention

        found = fitted_abstention(self, store, max_error, fit=fit, one_per_group=one_per_group, seed=seed)
        return self._replace(abstention=found)

    def predict_set(self, scores: Any, *, kind: Kind = "auto") -> np.ndarray:
        """Predict a set of classes for each example, with the thresholds of `with_sets`.

        Parameters
        ----------
        scores : dict or array
            The members' scores, in any form that `apply` takes.
        kind : str or dict, default "auto"
            The kind of the scores, as in `apply`.

        Returns
        -------
        numpy.ndarray
            Booleans that say whether each of `classes` is in each example's set.

        Examples
        --------
        >>> store = ed.demo_store().sel(loss="balanced-softmax", seed=[0, 1])
        >>> recipe = ed.select(store, fit="val", method="greedy", steps=2)
        >>> logits = store.to_xarray("noisy")["logits"].sel(model=recipe.members).values
        >>> recipe.with_sets(store, fit="test").predict_set(logits).shape
        (5000, 10)
        """
        return self._in_sets(self.apply(scores, kind=kind))

    def answers(self, scores: Any, *, kind: Kind = "auto") -> np.ndarray:
        """Decide which examples to answer, with the threshold of `with_abstention`.

        Parameters
        ----------
        scores : dict or array
            The members' scores, in any form that `apply` takes.
        kind : str or dict, default "auto"
            The kind of the scores, as in `apply`.

        Returns
        -------
        numpy.ndarray
            For each example, True to answer and False to refuse.

        Examples
        --------
        >>> store = ed.demo_store().sel(loss="balanced-softmax", seed=[0, 1])
        >>> recipe = ed.select(store, fit="val", method="greedy", steps=2)
        >>> logits = store.to_xarray("noisy")["logits"].sel(model=recipe.members).values
        >>> recipe.with_abstention(store, max_error=0.05, fit="test").answers(logits).shape
        (5000,)
        """
        return self._answered(self.apply(scores, kind=kind))

    def to_sklearn(
        self, estimators: Mapping[str, Any], *, response_method: str | Mapping[str, str] | None = None
    ) -> RecipeClassifier:
        """Wrap the recipe and its members' fitted estimators as one fitted scikit-learn classifier.

        Parameters
        ----------
        estimators : dict
            The fitted classifier of each member, by name.
        response_method : str or dict, optional
            "predict_proba", "predict_log_proba" or "decision_function", or a dict of model name to one of
            these. By default each estimator is asked for the kind of output that the recipe was fitted on.
            If the recipe does not record that, a `ValueError` asks for this option.

        Returns
        -------
        RecipeClassifier
            A classifier with `predict` and `predict_proba`. Fitting or cloning it leaves it unchanged.

        Examples
        --------
        >>> from sklearn.naive_bayes import GaussianNB
        >>> y = np.arange(200) % 2
        >>> X = np.random.default_rng(0).normal(y[:, None], size=(200, 2))
        >>> models = {"bayes": GaussianNB().fit(X[:100], y[:100])}
        >>> recipe = ed.select(ed.LogitStore.from_estimators(models, X[100:], y[100:]), method="greedy")
        >>> recipe.to_sklearn(models).predict([[-2, -2], [3, 3]])
        array([0, 1])
        """
        from ensemble_diag.recipes.classifier import RecipeClassifier

        return RecipeClassifier(self, estimators, response_method=response_method)

    def to_onnx(self, path: str | os.PathLike[str], *, kind: Kind = "auto", dtype: str = "float32") -> None:
        """Write the recipe as an ONNX model, for a service in any language. This needs the `onnx` extra.

        The model has an input named after each member, of shape (examples, classes), or (examples, 1) for a
        member that was fitted on one column. Its outputs are `probabilities` and `label`, as from `apply` and
        `predict`, and `prediction_set` and `answered` if the recipe has sets or abstention. The members
        themselves are not part of it. A row that `apply` refuses makes the runtime raise an error.

        A cascade is exported with its exit rules and the further output `stage`, at which each row left.
        The service decides which members to run: a row's outputs do not depend on later stages' scores.

        Parameters
        ----------
        path : str or path
            The file to write. An existing file is replaced only once the new one is complete.
        kind : str or dict, default "auto"
            The kind of the scores that the model will be given, as in `apply`.
        dtype : {"float32", "float64"}, default "float32"
            The type of the inputs and of `probabilities`. The arithmetic is always in float64.

        Examples
        --------
        >>> store = ed.LogitStore.from_arrays({"a": [0.1, 0.6, 0.4, 0.8] * 5}, [0, 0, 1, 1] * 5, split="val")
        >>> ed.select(store, method="greedy").to_onnx("recipe.onnx")
        >>> import onnxruntime
        >>> session = onnxruntime.InferenceSession("recipe.onnx", providers=["CPUExecutionProvider"])
        >>> session.run(["label"], {"a": np.float32([[0.1], [0.9]])})
        [array([0, 1]...)]
        """
        from ensemble_diag.recipes.onnx_export import exported

        self._check_portable("exported")
        self._check_kind(kind, None)
        content = exported(self, kind, dtype)
        with replacing(path) as draft:
            draft.write_bytes(content)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the recipe as a JSON file.

        Parameters
        ----------
        path : str or path
            The file to write. An existing file is replaced only once the new one is complete.

        Examples
        --------
        >>> store = ed.LogitStore.from_arrays({"a": [0.1, 0.6, 0.4, 0.8] * 5}, [0, 0, 1, 1] * 5, split="val")
        >>> recipe = ed.select(store, method="greedy")
        >>> recipe.save("recipe.json")
        """
        write_text(path, self.to_json())

    def to_json(self) -> str:
        """Serialise the recipe as JSON.

        Returns
        -------
        str
            The text that `save` writes.

        Examples
        --------
        >>> store = ed.LogitStore.from_arrays({"a": [0.1, 0.6, 0.4, 0.8] * 5}, [0, 0, 1, 1] * 5, split="val")
        >>> recipe = ed.select(store, method="greedy")
        >>> '"format": "ensemble-diag recipe"' in recipe.to_json()
        True
        """
        self._check_portable("saved")
        content = {name: vars(self)[name] for name in files.FIELDS}
        readings = {name: asdict(self.readings[name]) for name in self.members if name in self.readings}
        content |= {"pooling": self._pooling_name, "scores": self._score_rows(), "readings": readings}
        content |= {name: vars(self)[name] for name in files.OPTIONAL if vars(self)[name]}
        return files.as_text(content)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a recipe from a JSON file, checking every field.

        Parameters
        ----------
        path : str or path
            A file that `save` wrote, in this release or an earlier one.

        Returns
        -------
        Recipe

        Examples
        --------
        >>> store = ed.LogitStore.from_arrays({"a": [0.1, 0.6, 0.4, 0.8] * 5}, [0, 0, 1, 1] * 5, split="val")
        >>> recipe = ed.select(store, method="greedy")
        >>> recipe.save("recipe.json")
        >>> ed.Recipe.load("recipe.json").members
        ['a']
        """
        return cls(**files.read(path))

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Read a recipe from JSON text, checking every field.

        Parameters
        ----------
        text : str
            The result of `to_json`, or the `recipe` of a point of a `frontier`.

        Returns
        -------
        Recipe

        Examples
        --------
        >>> store = ed.LogitStore.from_arrays({"a": [0.1, 0.6, 0.4, 0.8] * 5}, [0, 0, 1, 1] * 5, split="val")
        >>> recipe = ed.select(store, method="greedy")
        >>> ed.Recipe.from_json(recipe.to_json()).members
        ['a']
        """
        return cls(**files.parse(text.item() if hasattr(text, "item") else text))

    def __repr__(self) -> str:
        return display.as_text(self)

    def _repr_html_(self) -> str:
        return display.as_html(self)

    def _applied(self, scores: Any, kind: Kind) -> tuple[np.ndarray, list[str]]:
        """Return the probabilities and the class names, which come from the scores if the recipe has none."""
        if kind != "auto":
            self._check_kind(kind, scores)
        arrays = by_member(scores, self.members)
        if hasattr(scores, "columns"):  # Each column is a model, so its heading names no class.
            arrays = [np.asarray(column)[:, None] for column in arrays]
        if any(map(is_labelled, arrays)):
            from ensemble_diag.recipes import labelled

            found = labelled.of_objects(self, arrays, kind, "test")
            return found.to_numpy(), found["class"].to_numpy().tolist()
        return self._probabilities(self._reader.logits(arrays, kind)), self.classes

    def _check_kind(self, kind: Kind, scores: Any) -> None:
        """Check `kind`, which may also name the models in `scores` that are not members."""
        check_kind(kind, dict.fromkeys([*self.members, *(scores if isinstance(scores, Mapping) else ())]))
        warn_if_overruled(kind, self.readings)

    def _check_portable(self, action: str) -> None:
        if isinstance(self.pooling, Pooling) and not is_built_in(self.pooling):
            raise ValueError(
                f"A recipe with your own pooling {self.pooling.name!r} cannot be {action}, since its file "
                "holds no code. Apply it in this program, or select with named poolings."
            )
