import joblib
import pytest
from sklearn.datasets import load_wine
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from jaxnet.sklearn import NetClassifier, NetRegressor


@pytest.mark.filterwarnings("ignore::RuntimeWarning:sklearn")
@parametrize_with_checks([NetClassifier(members=2), NetRegressor(members=2)])
def test_estimator_checks(estimator, check):
    check(estimator)


def test_a_pipeline_in_a_parallel_grid_search(tmp_path):
    x, y = load_wine(return_X_y=True, as_frame=True)
    pipeline = make_pipeline(StandardScaler(), NetClassifier(members=2, random_state=0))
    search = GridSearchCV(pipeline, {"netclassifier__epochs": [1, 60]}, cv=2, n_jobs=2).fit(x, y)
    assert search.best_params_ == {"netclassifier__epochs": 60}
    assert search.best_score_ > 0.9
    joblib.dump(search, tmp_path / "search")
    assert (joblib.load(tmp_path / "search").predict(x) == search.predict(x)).all()
