"""Trains a tiny vision transformer on the digits with Hugging Face's Trainer.

For a pretrained model, make `model` with `from_pretrained` instead. Nothing else changes.
"""

import torch
from sklearn.datasets import load_digits
from transformers import Trainer, TrainingArguments, ViTConfig, ViTForImageClassification, set_seed

import fedkeel


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(1) == prediction.label_ids).mean()}


set_seed(0)
shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
model = ViTForImageClassification(
    ViTConfig(image_size=8, patch_size=8, num_channels=1, num_labels=10, **shape)
)
site = fedkeel.connect(initial_model=model.state_dict)
images, labels = load_digits(return_X_y=True)
pixels = torch.tensor(images / 16, dtype=torch.float32).reshape(-1, 1, 8, 8)
rows = [{"pixel_values": image, "labels": int(label)} for image, label in zip(pixels, labels, strict=True)]
own = rows[site.index :: site.count]

for task in site.tasks():
    model.load_state_dict(task.model)
    # The Trainer seeds everything from its arguments. With a fixed seed, every round would shuffle alike.
    arguments = TrainingArguments(
        output_dir=site.cache_dir,
        seed=task.seed,
        num_train_epochs=2,
        learning_rate=0.01,
        per_device_train_batch_size=32,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(model, arguments, train_dataset=own[100:], compute_metrics=accuracy)
    if task.kind == "train":
        loss = trainer.train().training_loss
        site.finish(fedkeel.Result(model=model.state_dict(), weight=len(own) - 100, metrics={"loss": loss}))
    else:
        scores = trainer.evaluate(own[:100])
        site.finish(fedkeel.Result(weight=100, metrics={"accuracy": scores["eval_accuracy"]}))
