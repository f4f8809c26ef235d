"""What goes wrong becomes a sentence. A fault of our own is always logged and shown, once in a run."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import streamlit as st

from calc.core.errors import Error
from calc.ui.display import plain

FAULT = "This is a fault in vramplan, not in what you gave it."


def explanation(problem: Exception) -> str:
    """Markdown for whatever went wrong, which the caller must show."""
    if isinstance(problem, Error):
        return plain(str(problem))
    sentence = _logged(problem)
    _faults()[sentence] = True
    return sentence


@contextmanager
def explained() -> Iterator[None]:
    """Whatever goes wrong inside is told on the spot, and the rest of the page is still drawn."""
    try:
        yield
    except Exception as problem:
        st.error(explanation(problem), icon=":material/error:")


@contextmanager
def attempt() -> Iterator[None]:
    """Around a question that only improves the controls. A refusal is an answer; a fault waits for `tell_the_rest`."""
    try:
        yield
    except Error:
        pass
    except Exception as fault:
        _faults().setdefault(_logged(fault), False)


def tell_the_rest() -> None:
    """Call it last in a run."""
    for sentence, told in st.session_state.pop("faults", {}).items():
        if not told:
            st.error(sentence, icon=":material/error:")


def _faults() -> dict[str, bool]:
    """Whether each sentence has been shown."""
    faults: dict[str, bool] = st.session_state.setdefault("faults", {})
    return faults


def _logged(fault: Exception) -> str:
    sentence = plain(f"{FAULT} Your settings are kept; the terminal has the details. {type(fault).__name__}: {fault}")
    if sentence not in _faults():
        logging.getLogger("vramplan").error("The page failed.", exc_info=fault)
    return sentence
