"""python examples/with_keras.py [SEED]

A Keras model. `epochs` is only a budget: the callback decides when to stop.
"""

import sys

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import stopwell

params = {"width": 64, "learning_rate": 0.01}
seed = int(sys.argv[1]) if len(sys.argv) > 1 else 0
x, y = load_digits(return_X_y=True)
x, x_valid, y, y_valid = train_test_split(x / 16, y, random_state=0)

keras.utils.set_random_seed(seed)
model = keras.Sequential([keras.layers.Dense(params["width"], "relu"), keras.layers.Dense(10, "softmax")])
model.compile(keras.optimizers.AdamW(params["learning_rate"]), "sparse_categorical_crossentropy")
stopper = stopwell.KerasAutoStopping((x_valid, y_valid))

with stopwell.track("keras", params, seed):
    model.fit(x, y, batch_size=64, epochs=1000, verbose=0, callbacks=[stopper])
