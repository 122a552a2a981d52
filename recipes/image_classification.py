"""Classify images with a transformers or timm model: the template for a new task. docs/new-recipe.md explains it.

accelerate launch recipes/image_classification.py                  # the demo
accelerate launch recipes/image_classification.py --data pets/     # a folder for each class, or a table
"""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import mode
from typing import Any, ClassVar

import torch
import transformers
from torchvision.transforms import v2

from common.config import parse_options
from common.errors import UserError, script
from common.hub_models import open_unfilled, open_whole, opening, uncropped
from common.image_table import ImageTable, RowDataset, TableOptions
from common.options import option
from common.results import Evaluation
from common.run import Predictions, Run
from common.splits import fitted
from common.weights import describe_source

DEMO = {"data": "demo", "model": "tiny", "batch_size": 32, "lr": 2e-3}
SMOKE = DEMO | {
    "demo_size": 37,
    "val_size": 11,
    "batch_size": 8,
    "epochs": 2,
    "lr": 3e-4,
    "log_every": 1,
}
PRESETS = {"demo": DEMO, "smoke": SMOKE}
JITTER = v2.ColorJitter(brightness=0.2, contrast=0.2)


@dataclass
class Options(TableOptions):
    # This recipe
    model: str = option(
        "timm/resnet18.a1_in1k", "an image classifier's Hub id or folder, or `tiny`"
    )
    drop_path: float = option(0.0, "the tiny model's stochastic depth")
    epochs: int = option(5, "passes over the training set")
    lr: float = option(3e-4, "AdamW's first rate, which falls by a fifth with each epoch")
    flip: bool = option(
        False, "mirror half of the training images; only if no class tells left from right"
    )
    centre_crop: bool = option(
        False, "crop as the model's own processor does, in place of resizing the whole image"
    )

    IN_FORMAT_1: ClassVar = {"flip": True, "centre_crop": True}


def generate(folder: Path, count: int) -> None:
    """The demo's data: noise that is smeared across, smeared down or left as it is."""
    for index in range(count):
        label, shape = [("across", (3, 32, 4)), ("down", (3, 4, 32)), ("speckled", (3, 32, 32))][
            index % 3
        ]
        noise = torch.rand(shape, generator=torch.Generator().manual_seed(index))
        (folder / label).mkdir(parents=True, exist_ok=True)
        v2.functional.to_pil_image(noise).resize((32, 32)).save(folder / label / f"{index}.png")


def load_model(run: Run, options: Options, labels: list[str]) -> tuple[Any, Any]:
    """Return the network and its image processor. `--model` gets a new head for these labels."""
    kind, source = (
        transformers.AutoModelForImageClassification,
        options.resume_from or options.weights or options.model,
    )
    names = {"num_labels": len(labels), "id2label": dict(enumerate(labels))}
    if source == "tiny":
        sizes = {
            "hidden_sizes": [16, 32],
            "depths": [1, 1],
            "num_stages": 2,
            "drop_path_rate": options.drop_path,
        }
        return kind.from_config(
            transformers.ConvNextConfig(**sizes, **names)
        ), transformers.ViTImageProcessor(size=32)

    with opening(source, "an image classifier") as name:
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        if options.resume_from:  # the checkpoint brings the weights
            return open_unfilled(kind, name), processor
        if options.weights:
            return open_whole(kind, name), processor
        run.provenance.facts["pretrained model"] = describe_source(source)
        run.provenance.inherit(source)
        model = open_whole(kind, name, new_head=True, **names)
        return model, processor if options.centre_crop else uncropped(processor, model.config)


def logits_of(model: Any, batch: dict[str, Any]) -> torch.Tensor:
    layout = (
        torch.channels_last if batch["pixels"].is_cuda else torch.contiguous_format
    )  # each device's faster one
    logits: torch.Tensor = model(batch["pixels"].contiguous(memory_format=layout)).logits
    return logits.float()


def classify(run: Run, dataset: RowDataset) -> Predictions:
    out = run.predictions(dataset)
    with run.evaluating() as model:
        for indices, batch in out.batches():
            probabilities, numbers = logits_of(model, batch).softmax(-1).max(-1)
            for index, probability, number in zip(
                indices, probabilities.tolist(), numbers.tolist(), strict=True
            ):
                label = model.config.id2label[number]
                out.add(
                    index,
                    {"image": dataset.names[index], "label": label, "probability": probability},
                )
    return out


def score(run: Run, dataset: RowDataset, training_labels: list[str]) -> Evaluation:
    rows = dict(classify(run, dataset).items())
    truths = {index: dataset.cells[index][0] for index in rows}
    wrong = [index for index, row in rows.items() if row["label"] != truths[index]]
    captions = {index: f"{row['label']}; truly {truths[index]}" for index, row in rows.items()}

    own = mode(training_labels) if training_labels else None
    guess, baseline_name = fitted(
        own, run.provenance.baseline, lambda: mode(truths.values()), "commonest class"
    )
    return Evaluation(
        samples=len(rows),
        metrics={"accuracy": 1 - len(wrong) / len(rows)},
        main="accuracy",
        higher_is_better=True,
        baseline={"accuracy": list(truths.values()).count(guess) / len(rows)},
        baseline_name=baseline_name,
        split=dataset.split,
        predictions=list(rows.values()),
        pictures=dataset.pictures(
            captions, sorted(wrong, key=lambda index: -rows[index]["probability"])
        ),
    )


def train(
    run: Run, options: Options, model: Any, train_set: RowDataset, val_set: RowDataset
) -> None:
    steps_per_epoch, _ = run.length(train_set)
    training_labels = [label for (label,) in train_set.cells]
    run.provenance.baseline = mode(
        training_labels
    )  # the export remembers it, for data without a training split

    model, optimizer = run.prepare(
        model, torch.optim.AdamW(model.parameters(), options.lr, fused=True)
    )
    for step in run.steps(train_set, validation=val_set):
        for batch in step:
            run.backward(torch.nn.functional.cross_entropy(logits_of(model, batch), batch["label"]))
        run.update(optimizer, lambda done: 0.8 ** (done // steps_per_epoch))
        if step.should_evaluate:
            run.report(score(run, val_set, training_labels))


@script
def main() -> None:
    options = parse_options(Options, PRESETS)
    augment = v2.Compose([v2.RandomHorizontalFlip(0.5 * options.flip), JITTER])
    with Run(options) as run:
        table = ImageTable(run, options, columns=["label"], demo=generate)
        if options.mode == "check":
            return table.check(lambda image, label: (augment(image), label))
        model, processor = load_model(run, options, table.distinct("label"))
        numbers, run.exported_with = (
            {name: number for number, name in model.config.id2label.items()},
            [processor],
        )
        if options.mode != "predict" and (unknown := set(table.distinct("label")) - numbers.keys()):
            raise UserError(
                f"{options.weights} has no class {min(unknown)}; as --model it would get a new head"
            )

        def sample(image: Any, label: str = "") -> dict[str, Any]:
            return {
                "pixels": processor(image, return_tensors="pt").pixel_values[0],
                "label": numbers.get(label, -1),
            }

        if options.mode == "train":
            train_set = table.dataset(lambda image, label: sample(augment(image), label), "train")
            return train(run, options, model, train_set, table.dataset(sample, "val"))
        run.prepare(model)
        dataset = table.dataset(sample)
        if options.mode == "eval":
            return run.report(score(run, dataset, table.cells("label", "train")))
        out = classify(run, dataset)
        captions = {index: row["label"] for index, row in islice(out.items(), 6)}
        run.write_predictions(out.rows(), dataset.pictures(captions))


if __name__ == "__main__":
    main()
