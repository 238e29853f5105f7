"""python examples/with_sklearn.py [SEED]

Any model gets a verdict from its predictions. No stopper is needed.
"""

import sys

import numpy as np
from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import train_test_split

import stopwell

params = {"n_estimators": 100, "max_depth": 12}
seed = int(sys.argv[1]) if len(sys.argv) > 1 else 0
x, y = load_digits(return_X_y=True)
train, valid = train_test_split(np.arange(len(y)), random_state=0)

with stopwell.track("forest", params, seed) as run:
    model = RandomForestClassifier(**params, random_state=seed).fit(x[train], y[train])
    run.score("valid", ids=valid, labels=y[valid], probabilities=model.predict_proba(x[valid]))
