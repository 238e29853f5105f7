"""Any scikit-learn-compatible estimator as a model family."""
