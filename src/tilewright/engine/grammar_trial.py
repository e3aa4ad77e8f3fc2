"""Compiles a large grammar in a process of its own first, which can crash or be stopped at no cost to the engine.

llguidance recurses along a chain of definitions until the stack overflows, and some of its work is quadratic.
"""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import llguidance

LARGEST_UNTRIED = 4096  # characters, too few for either
TRIAL_SECONDS = 5
TRIAL_STACK_BYTES = 2**20  # less than a thread of the engine has


def require_harmless(text: str, vocabulary: int) -> None:
    """Whether it is valid is left to the real compile."""
    if len(text) <= LARGEST_UNTRIED:
        return
    command = [sys.executable, "-P", __file__, str(vocabulary)]
    try:
        trial = subprocess.run(command, input=text.encode(), capture_output=True, timeout=TRIAL_SECONDS)
    except subprocess.TimeoutExpired:
        raise ValueError(f"it takes over {TRIAL_SECONDS} s to compile") from None
    if trial.returncode == 1:  # a Python error, and so no fault of the grammar's
        raise RuntimeError(f"a grammar could not be tried: {trial.stderr.decode(errors='replace')[-300:]}")
    if trial.returncode:
        raise ValueError("its definitions refer to each other too deeply")


def _compile(text: str, vocabulary: int) -> None:
    llguidance.LLMatcher.validate_grammar(text)  # which gets past the names of tokens that the stand-in lacks
    stand_in = llguidance.TokenizerWrapper(_Bytes(vocabulary))
    llguidance.LLMatcher(llguidance.LLTokenizer(stand_in, slices=[]), text, log_level=0).compute_bitmask()


class _Bytes:
    """A tokenizer with a token for each byte, and as many ids as the real one."""

    bos_token_id, eos_token_id = None, 256

    def __init__(self, vocabulary: int) -> None:
        self.tokens = [bytes([byte]) for byte in range(256)] + [b"<end>"] + [b""] * (vocabulary - 257)
        self.special_token_ids = [256]

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


if __name__ == "__main__":
    threading.stack_size(TRIAL_STACK_BYTES)
    ThreadPoolExecutor().submit(_compile, sys.stdin.buffer.read().decode(), int(sys.argv[1])).result()
