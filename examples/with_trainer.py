"""python examples/with_trainer.py [SEED]

Hugging Face's Trainer, on a vision transformer that is small enough to need no download.
"""

import sys

import transformers
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import stopwell

params = {"width": 32, "learning_rate": 0.005}
seed = int(sys.argv[1]) if len(sys.argv) > 1 else 0
digits = load_digits()
images = (digits.images[:, None] / 16).astype("float32")
rows = [{"pixel_values": image, "label": int(label)} for image, label in zip(images, digits.target, strict=True)]
train, valid = train_test_split(rows, random_state=0)

transformers.set_seed(seed)
sizes = {"image_size": 8, "patch_size": 4, "num_channels": 1, "num_hidden_layers": 1, "num_attention_heads": 2}
config = transformers.ViTConfig(hidden_size=params["width"], intermediate_size=64, num_labels=10, **sizes)
arguments = transformers.TrainingArguments(
    "checkpoints",
    num_train_epochs=100,
    learning_rate=params["learning_rate"],
    warmup_steps=20,
    per_device_train_batch_size=64,
    per_device_eval_batch_size=256,
    seed=seed,
)
model = transformers.ViTForImageClassification(config)

with stopwell.track("trainer", params, seed):
    stopper = stopwell.TrainerAutoStopping()
    transformers.Trainer(model, arguments, train_dataset=train, eval_dataset=valid, callbacks=[stopper]).train()
