"""Classify images with a transformers or timm model: the template for a new task. docs/new-recipe.md explains it.

accelerate launch recipes/image_classification.py                  # the demo
accelerate launch recipes/image_classification.py --data pets/     # a folder for each class, or a table
"""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torchvision.transforms import v2

from common.config import parse_options
from common.errors import UserError, script
from common.hub_models import open_whole, opening
from common.image_table import ImageTable, RowDataset, TableOptions
from common.options import option
from common.results import Evaluation
from common.run import Run

DEMO = {"data": "demo", "model": "tiny", "batch_size": 32, "lr": 2e-3}
SMOKE = DEMO | {"demo_size": 37, "val_size": 11, "batch_size": 8, "epochs": 2, "lr": 3e-4, "log_every": 1}
PRESETS = {"demo": DEMO, "smoke": SMOKE}
AUGMENT = v2.Compose([v2.RandomHorizontalFlip(), v2.ColorJitter(brightness=0.2, contrast=0.2)])


@dataclass
class Options(TableOptions):
    # This recipe
    model: str = option("timm/resnet18.a1_in1k", "an image classifier's Hub id or folder, or `tiny`")
    drop_path: float = option(0.0, "the tiny model's stochastic depth")
    epochs: int = option(5, "passes over the training set")
    lr: float = option(3e-4, "AdamW's first rate, which falls by a fifth with each epoch")


def generate(folder: Path, count: int) -> None:
    """The demo's data: noise that is smeared across, smeared down or left as it is."""
    for index in range(count):
        label, shape = [("across", (3, 32, 4)), ("down", (3, 4, 32)), ("speckled", (3, 32, 32))][index % 3]
        noise = torch.rand(shape, generator=torch.Generator().manual_seed(index))
        (folder / label).mkdir(parents=True, exist_ok=True)
        v2.functional.to_pil_image(noise).resize((32, 32)).save(folder / label / f"{index}.png")


def load_model(options: Options, labels: list[str]) -> tuple[Any, Any]:
    """Return the network and its image processor. `--model` gets a new head for these labels."""
    kind, source = transformers.AutoModelForImageClassification, options.weights or options.model
    names = {"num_labels": len(labels), "id2label": dict(enumerate(labels))}
    if source == "tiny":
        sizes = {"hidden_sizes": [16, 32], "depths": [1, 1], "num_stages": 2, "drop_path_rate": options.drop_path}
        return kind.from_config(transformers.ConvNextConfig(**sizes, **names)), transformers.ViTImageProcessor(size=32)
    with opening(source, "an image classifier") as name:
        model = open_whole(kind, name) if options.weights else open_whole(kind, name, new_head=True, **names)
        return model, transformers.AutoImageProcessor.from_pretrained(name)


def logits_of(model: Any, batch: dict[str, Any]) -> torch.Tensor:
    layout = torch.channels_last if batch["pixels"].is_cuda else torch.contiguous_format  # each device's faster one
    logits: torch.Tensor = model(batch["pixels"].contiguous(memory_format=layout)).logits
    return logits.float()


def classify(run: Run, dataset: RowDataset) -> list[dict[str, Any]]:
    with run.evaluating() as model:
        best = (logits_of(model, batch).softmax(-1).max(-1) for batch in run.batches(dataset))
        pairs = [pair for shares, labels in best for pair in zip(labels.tolist(), shares.tolist(), strict=True)]
    found = [{"label": model.config.id2label[label], "probability": share} for label, share in pairs]
    return [{"image": name} | row for name, row in zip(dataset.names, run.gather(found), strict=True)]


def score(run: Run, dataset: RowDataset) -> Evaluation:
    rows, truths = classify(run, dataset), [label for (label,) in dataset.cells]
    wrong = [index for index, row in enumerate(rows) if row["label"] != truths[index]]
    captions = [f"{row['label']}; truly {truth}" for row, truth in zip(rows, truths, strict=True)]
    return Evaluation(
        samples=len(rows),
        metrics={"accuracy": 1 - len(wrong) / len(rows)},
        main="accuracy",
        higher_is_better=True,
        baseline={"accuracy": max(Counter(truths).values()) / len(rows)},
        baseline_name="commonest class",
        split=dataset.split,
        predictions=rows,
        pictures=dataset.pictures(captions, sorted(wrong, key=lambda index: -rows[index]["probability"])),
    )


def train(run: Run, options: Options, model: Any, train_set: RowDataset, val_set: RowDataset) -> None:
    steps_per_epoch, _ = run.length(train_set)
    model, optimizer = run.prepare(model, torch.optim.AdamW(model.parameters(), options.lr, fused=True))
    for step in run.steps(train_set):
        for batch in step:
            run.backward(torch.nn.functional.cross_entropy(logits_of(model, batch), batch["label"]))
        run.update(optimizer, lambda done: 0.8 ** (done // steps_per_epoch))
        if step.should_evaluate:
            run.report(score(run, val_set))


@script
def main() -> None:
    options = parse_options(Options, PRESETS)
    with Run(options) as run:
        table = ImageTable(run, options, columns=["label"], demo=generate)
        if options.mode == "check":
            return table.check(lambda image, label: (AUGMENT(image), label))
        model, processor = load_model(options, table.distinct("label"))
        numbers, run.exported_with = {name: number for number, name in model.config.id2label.items()}, [processor]
        if options.mode != "predict" and (unknown := set(table.distinct("label")) - numbers.keys()):
            raise UserError(f"{options.weights} has no class {min(unknown)}; as --model it would get a new head")

        def sample(image: Any, label: str = "") -> dict[str, Any]:
            return {"pixels": processor(image, return_tensors="pt").pixel_values[0], "label": numbers.get(label, -1)}

        if options.mode == "train":
            train_set = table.dataset(lambda image, label: sample(AUGMENT(image), label), "train")
            return train(run, options, model, train_set, table.dataset(sample, "val"))
        run.prepare(model)
        dataset = table.dataset(sample)
        if options.mode == "eval":
            return run.report(score(run, dataset))
        rows = classify(run, dataset)
        run.write_predictions(rows, dataset.pictures([row["label"] for row in rows]))


if __name__ == "__main__":
    main()
