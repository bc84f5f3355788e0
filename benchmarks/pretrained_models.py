"""Pretrained models in f32, int8 and bf16, beside other engines: `python -m benchmarks.pretrained_models`."""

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
# A model with no name has seeded weights.
MODELS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "BertModel", "text", 8, 128),
    "distilbert": ("distilbert/distilbert-base-uncased", "DistilBertModel", "text", 1, 128),
    "vit": ("google/vit-base-patch16-224", "ViTForImageClassification", "image", 224),
    "dinov2": ("facebook/dinov2-small", "Dinov2Model", "image", 224),
    "resnet": ("microsoft/resnet-50", "ResNetForImageClassification", "image", 224),
    "convnext": (None, "ConvNextForImageClassification", "image", 224),
    "mobilenet": (None, "MobileNetV2ForImageClassification", "image", 224),
    "whisper": ("openai/whisper-tiny", "WhisperModel", "sound", 30),
    "wav2vec2": ("facebook/wav2vec2-base-960h", "Wav2Vec2ForCTC", "sound", 5),
}
WITHOUT_ATTENTION = "resnet", "convnext", "mobilenet"
CONVOLVING = *WITHOUT_ATTENTION, "whisper", "wav2vec2"
OPTIONS = {"f32": {}, "int8": {"quantize": "int8"}, "bf16": {"precision": "bf16"}}
TURN_SECONDS = 0.2
WRONG = {"f32": 1e-3, "int8": 0.7, "bf16": 0.7}  # Unrelated results have a relative error of 1 or more.


@dataclass
class Model:
    """One model's files, each made when it is first needed."""

    name: str
    folder: Path
    from_pytorch: bool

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

        if self.from_pytorch:
            source = partial(exported, self.folder / "model.pt2", export)
            return compiled(self.folder / "pytorch", source, **OPTIONS[kind])
        return compiled(self.folder / "onnx", self.onnx, **OPTIONS[kind])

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

    def engines(self, kind: str) -> dict[str, tuple[str, dict, Path]]:
        """Ours, then each setting of a peer that is worth trying: the engine, its options and its file."""
        ours = {report.OURS: ("tensorkiln-file", {}, self.kiln(kind))}
        onnxruntime = "onnxruntime", {"dimensions": {}}
        if kind != "int8":
            peers = {"openvino": ("openvino", {"precision": kind}, self.onnx())}
            return ours | peers | ({"onnxruntime": (*onnxruntime, self.onnx())} if kind == "f32" else {})
        settings = ["products"] if self.name in WITHOUT_ATTENTION else ["products", "fused"]
        settings += ["convolutions"] if self.name in CONVOLVING else []
        files = {x: stored(self.folder / f"int8-{x}.onnx", partial(self._quantize, x)) for x in settings}
        return ours | {f"onnxruntime, {x}": (*onnxruntime, file) for x, file in files.items()}

    def _quantize(self, setting: str, path: Path) -> None:
        from onnxruntime import quantization

        if setting == "products" or self.name in WITHOUT_ATTENTION:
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
    """Prints each peer's figures. Returns the ratio to the fastest, and whether we err no more."""
    engines, expected = model.engines(kind), model.expected()
    with ExitStack() as stack:
        workers = [stack.enter_context(Worker(x, warm_up=False, **y)) for x, y, _ in engines.values()]
        errors = []
        for worker, (*_, file) in zip(workers, engines.values(), strict=True):
            worker.request("compile", Case(file, model.inputs))
            (result,), _ = worker.request("run")
            errors.append(accuracy.relative_error(result, expected))
        if not errors[0] < WRONG[kind]:
            raise Failure("failed", f"tensorkiln's relative error is {errors[0]:.1e}", "")
        seconds = in_turns(workers, lambda worker: worker.request("time", TURN_SECONDS), rounds)
    ours, *theirs = zip(seconds, errors, engines, strict=True)
    theirs.sort(key=lambda row: (not row[1] < WRONG[kind], row[0]))
    lead = f"{model.name:12}{report.duration(ours[0]):>11}{ours[1]:>9.1e}"
    for time, error, setting in theirs:
        ratio = report.times(time / ours[0])
        print(f"{lead:32}{report.duration(time):>13}{error:>9.1e}{ratio:>8}  {setting}", flush=True)
        lead = ""
    return theirs[0][0] / ours[0], ours[1] <= theirs[0][1]


@click.command(context_settings={"show_default": True})
@click.argument("chosen", nargs=-1, type=click.Choice([*MODELS, *OPTIONS]))
@click.option("--rounds", type=click.IntRange(min=1), default=7)
@click.option("--from-pytorch", is_flag=True, help="Compile PyTorch's export, and not the peers' ONNX file.")
@click.option("--prepare", is_flag=True, help="Only export and compile, and time nothing.")
@folder_option
def main(chosen: tuple[str, ...], rounds: int, from_pytorch: bool, prepare: bool, folder: Path) -> None:
    """Name models or types to run only those. By default it runs every model, in f32."""
    names, problems = [x for x in MODELS if x in chosen] or list(MODELS), []
    folder.mkdir(parents=True, exist_ok=True)
    for kind in [x for x in OPTIONS if x in chosen] or ["f32"]:
        if kind == "bf16" and not Machine(folder).instruction_peak("bf16"):
            print("bf16 is skipped: this CPU has no instruction for it")
            continue
        if prepare:
            for name in names:
                (model := Model(name, folder / name, from_pytorch)).engines(kind)
                model.expected()
            continue
        print(f"{kind:12}{'tensorkiln':>11}{'error':>9}{'peer':>13}{'error':>9}{'ratio':>8}")
        rows = []
        for name in names:
            try:
                rows.append(compare(Model(name, folder / name, from_pytorch), kind, rounds))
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
