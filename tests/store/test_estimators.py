import numpy as np
import pytest
from sklearn.datasets import load_iris, make_classification
from sklearn.ensemble import BaggingClassifier, RandomForestClassifier, VotingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

import ensemble_diag as ed

pytestmark = pytest.mark.filterwarnings("ignore:Zero probabilities")

X, Y = load_iris(return_X_y=True, as_frame=True)
X, Y = X.iloc[::-1], Y.iloc[::-1]
NAMES = np.array(["setosa", "versicolor", "virginica"])[Y]


@pytest.mark.parametrize("y", [NAMES, Y, Y + 1, 10.0 * Y, Y == 1])
def test_columns_and_labels_follow_the_classes(y):
    fitted = [GaussianNB().fit(X, y), LogisticRegression(max_iter=500).fit(X, y)]
    store = ed.LogitStore.from_estimators(fitted, X, y)
    assert store.models.index.tolist() == ["GaussianNB", "LogisticRegression"]
    assert store.classes == [str(name) for name in fitted[0].classes_]
    accuracy = ed.evaluate(store, [[0], [1]], poolings="prob").accuracy.values.ravel()
    assert accuracy.tolist() == pytest.approx([model.score(X, y) for model in fitted])
    assert ed.predict(store).example.values.tolist() == X.index.tolist()


def test_a_class_that_a_model_never_saw_gets_the_floor():
    seen = NAMES != "setosa"
    partial = LogisticRegression().fit(X[seen], NAMES[seen])
    store = ed.LogitStore.from_estimators({"all": GaussianNB().fit(X, NAMES), "partial": partial}, X, NAMES)
    np.testing.assert_allclose(
        ed.predict(store, "partial"), np.c_[np.zeros(150), partial.predict_proba(X)], atol=1e-6
    )


@pytest.mark.parametrize(
    "parent",
    [
        RandomForestClassifier(7, max_depth=2, random_state=0),
        BaggingClassifier(KNeighborsClassifier(2), 7, max_samples=4, max_features=2, random_state=0),
    ],
)
@pytest.mark.filterwarnings(
    "ignore:.*chance level", "ignore:Using the fractional value", "ignore:The number of unique"
)
def test_the_members_of_a_forest_or_bagger_pool_to_its_prediction(parent):
    store = ed.LogitStore.from_estimators(parent.fit(X, NAMES), X, NAMES)
    assert len(store.models) == 7
    np.testing.assert_allclose(ed.predict(store, pooling="prob"), parent.predict_proba(X), atol=1e-6)


@pytest.mark.parametrize(
    ("estimators", "y", "message"),
    [
        ([LinearSVC()], Y, "no predict_proba"),
        ([GaussianNB()], Y, "Fit it first"),
        ([], Y, "empty"),
        (KNeighborsClassifier().fit(X, np.c_[Y, Y]), Y, "several targets"),
        ([GaussianNB().fit(X, Y), GaussianNB().fit(X, NAMES)], Y, "by name and others by number"),
        ([GaussianNB().fit(X, Y + 1)], Y, "hold '0' .* not a class"),
    ],
)
def test_what_cannot_be_used_is_refused(estimators, y, message):
    with pytest.raises(ValueError, match=message):
        ed.LogitStore.from_estimators(estimators, X, y)


@pytest.mark.parametrize("y", [NAMES, Y + 1, 10 * Y, NAMES[Y < 2]])
def test_members_that_were_fitted_on_encoded_labels_take_the_names_in_classes(y):
    inputs = X if len(y) == len(X) else X[Y < 2]
    members = [("bayes", GaussianNB()), ("linear", LogisticRegression(max_iter=500))]
    voting = VotingClassifier(members, voting="soft").fit(inputs, y)
    for labels in (y, voting.le_.transform(y)):
        store = ed.LogitStore.from_estimators(voting.estimators_, inputs, labels, classes=voting.classes_)
        assert store.classes == [str(name) for name in voting.classes_]
        np.testing.assert_allclose(ed.predict(store, pooling="prob"), voting.predict_proba(inputs), atol=1e-6)
        assert ed.evaluate(store, poolings="prob").accuracy.item() == pytest.approx(voting.score(inputs, y))


def test_classes_that_leave_out_an_encoded_class_are_refused():
    with pytest.raises(ValueError, match="classes="):
        ed.LogitStore.from_estimators([GaussianNB().fit(X, Y)], X, classes=["a", "b"])


@pytest.mark.parametrize("n_rows", [200, 3000])
def test_a_threshold_of_the_estimators_own_draws_a_warning(n_rows):
    inputs, y = make_classification(n_rows, 5, weights=[0.8], random_state=0)
    y = np.array(["no", "yes"])[y]
    tuned = make_pipeline(FixedThresholdClassifier(LogisticRegression(), threshold=0.1)).fit(inputs, y)
    with pytest.warns(UserWarning, match="threshold.*'yes'.*from_arrays"):
        store = ed.LogitStore.from_estimators([tuned], inputs, y)
    np.testing.assert_allclose(ed.predict(store), tuned.predict_proba(inputs), atol=1e-6)
    plain = [FixedThresholdClassifier(LogisticRegression()), KNeighborsClassifier(4), GaussianNB()]
    assert len(ed.LogitStore.from_estimators([each.fit(inputs, y) for each in plain], inputs, y).models) == 3
