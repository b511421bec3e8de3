"""Which sampler and loss suit long-tailed digits? No download is needed."""

from sklearn.model_selection import GridSearchCV

from sklt import LongTailImageClassifier
from sklt.datasets import load_digits_lt
from sklt.metrics import long_tail_report

digits = load_digits_lt()  # 128 zeros, down to 6 nines

search = GridSearchCV(
    LongTailImageClassifier(max_epochs=8, random_state=0),
    {"sampler": [None, "balanced"], "loss": ["cross_entropy", "focal", "balanced_softmax"]},
    scoring="balanced_accuracy",
    cv=3,
).fit(digits.X, digits.y)

print(f"{'sampler':10}{'loss':18}cross-validated balanced accuracy")
for params, score in zip(search.cv_results_["params"], search.cv_results_["mean_test_score"]):
    print(f"{params['sampler']!s:10}{params['loss']:18}{score:.1%}")

print(f"\nOn the test set, with {search.best_params_}:\n")
print(long_tail_report(digits.y_test, search.predict(digits.X_test), digits.y))
