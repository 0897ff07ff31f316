import numpy as np
import pytest
from sklearn.datasets import load_iris
from sklearn.ensemble import BaggingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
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
