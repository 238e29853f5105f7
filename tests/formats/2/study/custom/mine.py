import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from torch import nn

from stopwell import Callback


class Net(nn.Sequential):
    def __init__(self, inputs, outputs, width):
        super().__init__(nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, outputs))


def build_keras_model(input_shape, outputs):
    import keras

    return keras.Sequential([keras.Input(input_shape), keras.layers.Dense(outputs)])


class Ratios(TransformerMixin, BaseEstimator):
    def fit(self, table, labels=None):
        self.scale_ = float(table["X"].abs().median())
        return self

    def transform(self, table):
        return table.assign(Ratio=table["X"] * table["Y"] / self.scale_)


def absolute_error(outputs, labels):
    return (outputs.flatten() - labels.flatten()).abs()


def median_error(actual, predicted):
    return np.median(np.abs(actual - predicted))


class StopAtEpoch(Callback):
    def __init__(self, epoch):
        self.epoch = epoch

    def on_epoch_end(self, state):
        if state.epoch >= self.epoch:
            state.stop(f"epoch {self.epoch} was reached")
