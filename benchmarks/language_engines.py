"""A language model on tensorkiln and on llama.cpp, behind the same measurements."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

CAPACITY = 2048


def surprise(logits: np.ndarray, tokens: np.ndarray) -> float:
    """The mean negative log-probability of each token after the first."""
    shifted = logits[:-1] - logits[:-1].max(-1, keepdims=True)
    chosen = shifted[np.arange(len(shifted)), tokens[1:]]
    return float(np.mean(np.log(np.exp(shifted).sum(-1, dtype=np.float64)) - chosen))


class LanguageModel(ABC):
    @abstractmethod
    def restart(self) -> None:
        """Empties the cache."""

    @abstractmethod
    def append(self, tokens: np.ndarray) -> np.ndarray:
        """The logits after the last token."""

    @abstractmethod
    def score(self, tokens: np.ndarray) -> np.ndarray:
        """The logits after each token."""

    def time(self, prompt: np.ndarray, parts: Sequence[np.ndarray]) -> tuple[float, np.ndarray]:
        """The seconds that appending the parts to the prompt takes, and the last logits."""
        self.restart()
        if len(prompt):
            self.append(prompt)
        start = time.perf_counter()
        for part in parts:
            logits = self.append(part)
        return time.perf_counter() - start, logits

    def surprise(self, tokens: np.ndarray) -> float:
        self.restart()
        return surprise(self.score(tokens), tokens)


class KilnModel(LanguageModel):
    def __init__(self, path: str, threads: int) -> None:
        import tensorkiln

        executable = tensorkiln.load(path, threads=threads)
        self._session = executable.session()
        self._entries = {name: self._session[name] for name in executable.entries}

    def restart(self):
        self._session.state["position"] = 0

    def append(self, tokens):
        return self._entries["decode" if len(tokens) == 1 else "prefill"](tokens)[0]

    def score(self, tokens):
        return self._entries["score"](tokens)[0]


class LlamaCpp(LanguageModel):
    """Through its C interface, so that the binding's own work on each token does not count."""

    def __init__(self, path: str, threads: int, flash: bool) -> None:
        import llama_cpp

        self._library = llama_cpp
        self._model = llama_cpp.Llama(
            path, n_ctx=CAPACITY, n_threads=threads, n_threads_batch=threads, flash_attn=flash, verbose=False
        )
        self._context, self._size = self._model.ctx, self._model.n_vocab()
        self._batch = llama_cpp.llama_batch_init(CAPACITY, 0, 1)

    def restart(self):
        self._library.llama_memory_clear(self._library.llama_get_memory(self._context), False)

    def append(self, tokens):
        numbers = np.ctypeslib.as_ctypes(tokens.astype(np.int32))
        return self._decode(self._library.llama_batch_get_one(numbers, len(tokens)), 1)[0]

    def score(self, tokens):
        batch = self._batch
        batch.n_tokens = len(tokens)
        for n, token in enumerate(tokens):
            batch.token[n], batch.pos[n], batch.logits[n] = token, n, True
            batch.n_seq_id[n], batch.seq_id[n][0] = 1, 0
        return self._decode(batch, len(tokens))

    def _decode(self, batch, rows: int) -> np.ndarray:
        if status := self._library.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        return np.ctypeslib.as_array(self._library.llama_get_logits(self._context), (rows, self._size))
