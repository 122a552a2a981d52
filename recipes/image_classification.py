"""Classify images with a transformers or timm model. docs/new-recipe.md explains this template.

accelerate launch recipes/image_classification.py                # the demo
accelerate launch recipes/image_classification.py --data pets/   # a folder per class, or a table
"""

from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import mode as commonest
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torchvision.transforms import v2

from common.config import parse_options
from common.errors import UserError, script
from common.hub_models import open_unfilled, open_whole, opening, uncropped
from common.image_table import ImageTable, RowDataset, TableOptions
from common.onnx_export import Graph, ProcessorInput, export_onnx
from common.options import option
from common.results import Evaluation
from common.run import Predictions, Run
from common.splits import fitted
from common.step import Step
from common.weights import describe_source

DEMO = {"data": "demo", "model": "tiny", "batch_size": 32, "lr": 2e-3}
SMOKE = {"demo_size": 37, "val_size": 11, "batch_size": 8, "epochs": 2, "lr": 3e-4, "log_every": 1}
PRESETS = {"demo": DEMO, "smoke": DEMO | SMOKE}


@dataclass
class Options(TableOptions):
    # This recipe
    model: str = option("timm/resnet18.a1_in1k", "a classifier's Hub id or folder, or `tiny`")
    drop_path: float = option(0.0, "the tiny model's stochastic depth")
    epochs: int = option(5, "passes over the training set")
    lr: float = option(3e-4, "AdamW's learning rate, which falls by a fifth with each epoch")
    flip: bool = option(False, "mirror half of the images; only if no class tells left from right")
    centre_crop: bool = option(False, "crop as the model's processor does, and do not resize whole")

    IN_FORMAT_1: ClassVar = {"flip": True, "centre_crop": True}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mode != "eval":
            self.refuse_flags(["split"], "it is for --mode eval")
        if self.model != "tiny":
            self.refuse_flags(["drop_path"], "it is for --model tiny")


def compute_loss(model: Any, batch: dict[str, Any], step: Step, options: Options) -> torch.Tensor:
    return F.cross_entropy(logits_of(model, batch), batch["label"])


def train(run: Run, options: Options, table: ImageTable) -> None:
    model, sample = load_model(run, options, table)

    # The data. The export remembers the baseline, for data without a training split.
    train_set = table.dataset(partial(sample, augment=augmentation(options)), "train")
    val_set = table.dataset(sample, "val")
    training_labels = [label for (label,) in train_set.cells]
    run.provenance.baseline = commonest(training_labels)

    # The optimizer, and a factor on its learning rate. Any scheduler can take that one's place.
    optimizer = torch.optim.AdamW(model.parameters(), options.lr, fused=True)
    steps_per_epoch, _ = run.length(train_set)

    def schedule(steps_done: int) -> float:
        return 0.8 ** (steps_done // steps_per_epoch)

    # The loop.
    model, optimizer = run.prepare(model, optimizer)
    for step in run.steps(train_set, validation=val_set):
        for batch in step:
            run.backward(compute_loss(model, batch, step, options))
        run.update(optimizer, schedule)

        if step.should_evaluate:
            run.report(evaluate(run, val_set, training_labels))


def evaluate(run: Run, dataset: RowDataset, training_labels: list[str]) -> Evaluation:
    rows = dict(classify(run, dataset).items())
    truths = {index: dataset.cells[index][0] for index in rows}

    # The report shows the most confident mistakes.
    wrong = [index for index, row in rows.items() if row["label"] != truths[index]]
    wrong.sort(key=lambda index: -rows[index]["probability"])
    captions = {index: f"{row['label']}; truly {truths[index]}" for index, row in rows.items()}

    # The baseline always answers with one class.
    own = commonest(training_labels) if training_labels else None
    guess, baseline_name = fitted(
        own, run.provenance.baseline, lambda: commonest(truths.values()), "commonest class"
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
        pictures=dataset.pictures(captions, wrong),
    )


def predict(run: Run, dataset: RowDataset) -> None:
    out = classify(run, dataset)
    captions = {index: row["label"] for index, row in islice(out.items(), 6)}
    run.write_predictions(out.rows(), dataset.pictures(captions))


def classify(run: Run, dataset: RowDataset) -> Predictions:
    out = run.predictions(dataset)
    with run.evaluating() as model:
        for indices, batch in out.batches():
            best = logits_of(model, batch).softmax(-1).max(-1)
            answers = zip(indices, best.indices.tolist(), best.values.tolist(), strict=True)
            for index, number, probability in answers:
                row = {"image": dataset.names[index], "label": model.config.id2label[number]}
                out.add(index, row | {"probability": probability})
    return out


def export(run: Run, options: Options) -> None:
    model, processor = open_classifier(run, options, labels=[])
    given = ProcessorInput(processor)

    def forward(images: torch.Tensor) -> torch.Tensor:
        return logits_of(model, {"pixels": given.pixels(images)}).softmax(-1)

    inputs = {"images": given.input("resized whole (or cropped, if `image_processor` says so)")}
    outputs = {"probabilities": "of each of `classes`"}
    classes = [name for _, name in sorted(model.config.id2label.items())]
    notes = {"classes": classes, **given.notes}
    export_onnx(run, {"model": Graph(model, forward, inputs, outputs, notes)})


def logits_of(model: Any, batch: dict[str, Any]) -> torch.Tensor:
    """Pixels [B, 3, H, W] -> [B, classes]."""
    pixels = batch["pixels"]
    if pixels.is_cuda:  # the faster layout there
        pixels = pixels.contiguous(memory_format=torch.channels_last)
    logits: torch.Tensor = model(pixels).logits
    return logits.float()


def make_sample(
    processor: Any, numbers: dict[str, int], image: Any, label: str = "", augment: Any = None
) -> dict[str, Any]:
    if augment is not None:
        image = augment(image)
    pixels = processor(image, return_tensors="pt").pixel_values[0]
    return {"pixels": pixels, "label": numbers.get(label, -1)}


def augmentation(options: Options) -> v2.Compose:
    flip = v2.RandomHorizontalFlip(0.5 if options.flip else 0.0)
    return v2.Compose([flip, v2.ColorJitter(brightness=0.2, contrast=0.2)])


def load_model(run: Run, options: Options, table: ImageTable) -> tuple[Any, Any]:
    """Return the network, and the function that makes its sample from an image and a label."""
    labels = table.distinct("label")
    model, processor = open_classifier(run, options, labels)
    run.exported_with = [processor]

    numbers = {name: number for number, name in model.config.id2label.items()}
    unknown = set(labels) - numbers.keys()
    if unknown and options.mode != "predict":
        raise UserError(
            f"{options.weights} has no class {min(unknown)}; as --model it would get a new head"
        )
    return model, partial(make_sample, processor, numbers)


def open_classifier(run: Run, options: Options, labels: list[str]) -> tuple[Any, Any]:
    """Return the network and its image processor. `--model` gets a new head for these labels."""
    kind = transformers.AutoModelForImageClassification
    source = options.resume_from or options.weights or options.model
    head = {"num_labels": len(labels), "id2label": dict(enumerate(labels))}
    if source == "tiny":
        sizes = {"hidden_sizes": [16, 32], "depths": [1, 1], "num_stages": 2}
        config = transformers.ConvNextConfig(**sizes, **head, drop_path_rate=options.drop_path)
        return kind.from_config(config), transformers.ViTImageProcessor(size=32)

    with opening(source, "an image classifier") as name:
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        if options.resume_from:  # the checkpoint brings the weights
            return open_unfilled(kind, name), processor
        if options.weights:
            return open_whole(kind, name), processor

        run.provenance.facts["pretrained model"] = describe_source(source)
        run.provenance.inherit(source)
        model = open_whole(kind, name, new_head=True, **head)
        return model, processor if options.centre_crop else uncropped(processor, model.config)


def generate(folder: Path, count: int) -> None:
    """The demo's data: noise that is smeared across, smeared down or left as it is."""
    shapes = {"across": (3, 32, 4), "down": (3, 4, 32), "speckled": (3, 32, 32)}
    for index in range(count):
        label = list(shapes)[index % 3]
        noise = torch.rand(shapes[label], generator=torch.Generator().manual_seed(index))
        image: Image.Image = v2.functional.to_pil_image(noise).resize((32, 32))
        (folder / label).mkdir(parents=True, exist_ok=True)
        image.save(folder / label / f"{index}.png")


@script
def main() -> None:
    options = parse_options(Options, PRESETS)
    with Run(options) as run:
        table = ImageTable(run, options, columns=["label"], demo=generate)
        match options.mode:
            case "train":
                train(run, options, table)
            case "eval":
                model, sample = load_model(run, options, table)
                run.prepare(model)
                run.report(evaluate(run, table.dataset(sample), table.cells("label", "train")))
            case "predict":
                model, sample = load_model(run, options, table)
                run.prepare(model)
                predict(run, table.dataset(sample))
            case "check":
                augment = augmentation(options)
                table.check(lambda image, label: (augment(image), label))
            case "export":
                export(run, options)


if __name__ == "__main__":
    main()
