"""Private PCA in a scikit-learn pipeline.

Only the PCA step is private. The classifier after it is fitted on raw rows, and may not be published.
"""

from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

import npm_toolkit as nt

train, test, train_labels, test_labels = train_test_split(*load_digits(return_X_y=True), random_state=0)
private = nt.PrivatePCA(10, epsilon=2, delta=1e-6, bounds=(0, 16))

for pca in (PCA(10), private):
    model = make_pipeline(pca, KNeighborsClassifier()).fit(train, train_labels)
    print(f"{type(pca).__name__}: {model.score(test, test_labels):.1%} of digits right")
print(private.receipt_)
