"""The recipes as their readers would write them today.

Each calls `record_time` at its start and after each epoch, and returns its accuracy on `valid`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from stopwell.data.columns.image import get_pixels
from stopwell.data.rows import Rows

type RecordTime = Callable[[], None]


def train_rnn(train: Rows, valid: Rows, epochs: int, record_time: RecordTime) -> float:
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    def make_loader(rows: Rows, shuffle: bool) -> DataLoader:
        images = torch.tensor(get_pixels(rows.inputs["pixels"])[..., 0] / 255, dtype=torch.float32)
        return DataLoader(TensorDataset(images, torch.tensor(rows.labels).long()), 100, shuffle)

    torch.manual_seed(0)
    cells = nn.RNN(28, 100, num_layers=3, batch_first=True)
    head = nn.Linear(100, 10)
    optimizer = torch.optim.SGD([*cells.parameters(), *head.parameters()], lr=0.05)
    train_loader = make_loader(train, shuffle=True)
    valid_loader = make_loader(valid, shuffle=False)
    record_time()
    for _ in range(epochs):
        for images, labels in train_loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(head(cells(images)[0][:, -1]), labels).backward()
            optimizer.step()
        with torch.no_grad():
            correct_count = sum(
                int((head(cells(images)[0][:, -1]).argmax(1) == labels).sum()) for images, labels in valid_loader
            )
        record_time()
    return correct_count / len(valid)


def _fit_keras(
    layers: list[Any], optimizer: Any, record_time: RecordTime, *data: Any, callbacks: tuple = (), **options: Any
) -> float:
    import keras

    model = keras.Sequential(layers)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    timer = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: record_time())
    record_time()
    return model.fit(*data, verbose=0, callbacks=[*callbacks, timer], **options).history["val_accuracy"][-1]


def train_cnn(train: Rows, valid: Rows, epochs: int, record_time: RecordTime) -> float:
    import keras
    from keras import layers
    from tensorflow.keras.preprocessing.image import ImageDataGenerator

    keras.utils.set_random_seed(0)
    stack = [keras.Input((28, 28, 1))]
    for filters in (32, 64):
        for _ in range(2):
            stack += [layers.Conv2D(filters, 3, padding="same", activation="relu"), layers.BatchNormalization()]
        stack += [layers.MaxPooling2D(2), layers.Dropout(0.25)]
    stack.append(layers.Flatten())
    for units, dropout in ((512, 0.25), (1024, 0.5)):
        stack += [layers.Dense(units, activation="relu"), layers.BatchNormalization(), layers.Dropout(dropout)]
    stack.append(layers.Dense(10, activation="softmax"))
    augment = ImageDataGenerator(rotation_range=10, zoom_range=0.1, width_shift_range=0.1, height_shift_range=0.1)
    return _fit_keras(
        stack,
        "adam",
        record_time,
        augment.flow(get_pixels(train.inputs["pixels"]) / np.float32(255), train.labels, batch_size=64),
        validation_data=(get_pixels(valid.inputs["pixels"]) / np.float32(255), valid.labels),
        callbacks=(keras.callbacks.LearningRateScheduler(lambda epoch: 0.001 * 0.9**epoch),),
        epochs=epochs,
    )


def train_digits_mlp(train: Rows, valid: Rows, epochs: int, record_time: RecordTime) -> float:
    import keras

    def make_dense(units: int, activation: str) -> keras.Layer:
        initializers = {f"{part}_initializer": keras.initializers.RandomNormal(0, 1) for part in ("kernel", "bias")}
        return keras.layers.Dense(units, activation, **initializers)

    keras.utils.set_random_seed(0)
    train_inputs, valid_inputs = (
        get_pixels(rows.inputs["pixels"]).reshape(-1, 784) / np.float32(255) for rows in (train, valid)
    )
    stack = [keras.Input((784,)), make_dense(256, "tanh"), make_dense(256, "tanh"), make_dense(10, "softmax")]
    options: dict[str, Any] = {"validation_data": (valid_inputs, valid.labels), "batch_size": 128, "epochs": epochs}
    return _fit_keras(stack, keras.optimizers.SGD(0.1), record_time, train_inputs, train.labels, **options)


def train_newsgroups_mlp(train: Rows, valid: Rows, epochs: int, record_time: RecordTime) -> float:
    import keras
    from sklearn.feature_extraction.text import CountVectorizer

    def make_dense(units: int, activation: str) -> keras.Layer:
        return keras.layers.Dense(units, activation, kernel_initializer="glorot_normal")

    keras.utils.set_random_seed(42)
    words = CountVectorizer(max_features=1000, binary=True, dtype=np.float32)
    train_inputs = words.fit_transform(train.inputs["text"]).toarray()
    valid_inputs = words.transform(valid.inputs["text"]).toarray()
    stack = [keras.Input((1000,)), make_dense(128, "relu"), make_dense(128, "relu"), make_dense(20, "softmax")]
    options: dict[str, Any] = {"validation_data": (valid_inputs, valid.labels), "batch_size": 32, "epochs": epochs}
    return _fit_keras(stack, "adam", record_time, train_inputs, train.labels, **options)


def train_linear_svc(train: Rows, valid: Rows, epochs: int, record_time: RecordTime) -> float:
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_pipeline
    from sklearn.svm import LinearSVC

    record_time()
    model = make_pipeline(TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True), LinearSVC())
    model.fit(train.inputs["text"], train.labels)
    record_time()
    return model.score(valid.inputs["text"], valid.labels)
