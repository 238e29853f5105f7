"""Panels of time series: their frequency, their backtest windows, and the rows to forecast."""
