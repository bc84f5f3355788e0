"""Pretrained models in int8 and bf16, beside other engines: `python -m benchmarks.narrow_models`."""

import logging
import shutil
import statistics
import sys
import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import click
import numpy as np

from benchmarks import accuracy, report
from benchmarks.case import Case, write_inputs
from benchmarks.engines import THREADS
from benchmarks.floor import Machine
from benchmarks.measure import in_turns
from benchmarks.stored import compiled, exported, folder_option, stored
from benchmarks.worker import Failure, Worker

# The name on Hugging Face, the class, and the function of pretrained.py that makes the input, with its sizes.
MODELS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "BertModel", "text", 8, 128),
    "distilbert": ("distilbert/distilbert-base-uncased", "DistilBertModel", "text", 1, 128),
    "vit": ("google/vit-base-patch16-224", "ViTForImageClassification", "image", 224),
    "dinov2": ("facebook/dinov2-small", "Dinov2Model", "image", 224),
    "resnet": ("microsoft/resnet-50", "ResNetForImageClassification", "image", 224),
    "whisper": ("openai/whisper-tiny", "WhisperModel", "sound", 30),
    "wav2vec2": ("facebook/wav2vec2-base-960h", "Wav2Vec2ForCTC", "sound", 5),
}
CONVOLVING = "resnet", "whisper", "wav2vec2"
OPTIONS = {"int8": {"quantize": "int8"}, "bf16": {"precision": "bf16"}, "f32": {}}
PEERS = {"int8": "onnxruntime", "bf16": "openvino", "f32": "openvino"}
TURN_SECONDS = 0.2
WRONG = 0.7  # Unrelated results have a relative error of 1 or more.


@dataclass
class Model:
    """One model's files, each made when it is first needed."""

    name: str
    folder: Path

    @cached_property
    def module(self):
        from benchmarks import pretrained

        return pretrained.load(*MODELS[self.name][:2])

    @cached_property
    def inputs(self) -> Path:
        def write(path: Path) -> None:
            from benchmarks import pretrained

            name, _, maker, *sizes = MODELS[self.name]
            write_inputs(path, [getattr(pretrained, maker)(name, *sizes)])

        return stored(self.folder / "inputs.npz", write)

    @cached_property
    def argument(self):
        import torch

        return torch.from_numpy(np.load(self.inputs)["arr_0"])

    def expected(self) -> np.ndarray:
        return np.load(stored(self.folder / "expected.npy", lambda x: np.save(x, self.module(self.argument))))

    def kiln(self, kind: str) -> Path:
        def export():
            import torch

            return torch.export.export(self.module, (self.argument,))

        source = partial(exported, self.folder / "model.pt2", export)
        return compiled(self.folder / self.name, source, **OPTIONS[kind])

    def onnx(self, fused: bool = False) -> Path:
        def write(path: Path) -> None:
            import torch
            from onnxruntime.transformers.optimizer import optimize_model

            from benchmarks import pretrained

            name, kind, *_ = MODELS[self.name]
            module = pretrained.load(name, kind, attn_implementation="onnxruntime") if fused else self.module
            # ONNX Runtime's fusions look for what the TorchScript exporter writes.
            with warnings.catch_warnings(action="ignore"):
                torch.onnx.export(module, (self.argument,), path, dynamo=False, opset_version=17)
            if fused:
                optimize_model(str(path), "bert", opt_level=0).save_model_to_file(str(path))

        return stored(self.folder / ("fused.onnx" if fused else "model.onnx"), write)

    def peer_files(self, kind: str) -> dict[str, Path]:
        """By the name of each setting that is worth trying."""
        if kind != "int8":
            return {kind: self.onnx()}
        settings = ["products", "fused"] if self.name != "resnet" else ["products"]
        settings += ["convolutions"] if self.name in CONVOLVING else []
        return {x: stored(self.folder / f"int8-{x}.onnx", partial(self._quantize, x)) for x in settings}

    def _quantize(self, setting: str, path: Path) -> None:
        from onnxruntime import quantization

        if setting == "products" or self.name == "resnet":
            quantization.quant_pre_process(self.onnx(), path, skip_symbolic_shape=True)
        else:
            shutil.copy(self.onnx(fused=True), path)
        logging.getLogger().setLevel(logging.ERROR)  # It takes a fused model for one that was not prepared.
        quantization.quantize_dynamic(
            path,
            path,
            ["MatMul", "Gemm", *(["Conv"] if setting == "convolutions" else [])],
            per_channel=True,
            extra_options={"DefaultTensorType": 1},  # Float, for the results of fused ops.
        )


def compare(model: Model, kind: str, rounds: int) -> tuple[float, bool]:
    """Prints each of the peer's settings. Returns the ratio to the fastest, and whether we err no more."""
    files, expected = {report.OURS: model.kiln(kind)} | model.peer_files(kind), model.expected()
    options = {"dimensions": {}} if kind == "int8" else {"precision": kind}
    with ExitStack() as stack:
        workers = [stack.enter_context(Worker("tensorkiln-file", warm_up=False))]
        workers += [
            stack.enter_context(Worker(PEERS[kind], warm_up=False, **options)) for _ in list(files)[1:]
        ]
        errors = []
        for worker, file in zip(workers, files.values(), strict=True):
            worker.request("compile", Case(file, model.inputs))
            (result,), _ = worker.request("run")
            errors.append(accuracy.relative_error(result, expected))
        if not errors[0] < WRONG:
            raise Failure("failed", f"tensorkiln's relative error is {errors[0]:.2f}", "")
        seconds = in_turns(workers, lambda worker: worker.request("time", TURN_SECONDS), rounds)
    ours, *theirs = zip(seconds, errors, files, strict=True)
    theirs.sort(key=lambda row: (not row[1] < WRONG, row[0]))
    lead = f"{model.name:12}{report.duration(ours[0]):>11}{ours[1]:>9.1e}"
    for time, error, setting in theirs:
        ratio = report.times(time / ours[0])
        print(f"{lead:32}{report.duration(time):>13}{error:>9.1e}{ratio:>8}  {setting}", flush=True)
        lead = ""
    return theirs[0][0] / ours[0], ours[1] <= theirs[0][1]


@click.command(context_settings={"show_default": True})
@click.argument("chosen", nargs=-1, type=click.Choice([*MODELS, *OPTIONS]))
@click.option("--rounds", type=click.IntRange(min=1), default=7)
@folder_option
def main(chosen: tuple[str, ...], rounds: int, folder: Path) -> None:
    """Name models or types to run only those. By default it runs every model, in int8 and bf16."""
    names, problems = [x for x in MODELS if x in chosen] or list(MODELS), []
    folder.mkdir(parents=True, exist_ok=True)
    for kind in [x for x in OPTIONS if x in chosen] or ["int8", "bf16"]:
        if kind == "bf16" and not Machine(folder).instruction_peak("bf16"):
            print("bf16 is skipped: this CPU has no instruction for it")
            continue
        print(f"{kind:12}{'tensorkiln':>11}{'error':>9}{PEERS[kind]:>13}{'error':>9}{'ratio':>8}  setting")
        rows = []
        for name in names:
            try:
                rows.append(compare(Model(name, folder / name), kind, rounds))
            except Failure as failure:
                problems.append(f"{name} in {kind} {failure.kind}: {failure}\n{failure.log}")
        if rows:
            ratios, as_exact = zip(*rows, strict=True)
            print(
                f"geometric mean {report.times(statistics.geometric_mean(ratios))} over {len(rows)} of "
                f"{len(names)}, with no more error in {sum(as_exact)}; threads: {THREADS}"
            )
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
