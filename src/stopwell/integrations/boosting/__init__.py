"""Callbacks for the training loops of LightGBM, XGBoost and CatBoost."""
