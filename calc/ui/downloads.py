"""Files that are made after the click, from the settings as they are then.

A click also commits whatever is still being typed. `st.download_button` serves what the previous run prepared, so it
would give the previous table, or nothing where the new run has already revoked it. A plain button's click arrives
together with the typed value.
"""

import secrets
from base64 import b64encode
from collections.abc import Callable
from typing import Any

import streamlit as st

from calc.ui import faults, state

_TYPES = {"md": "text/markdown", "csv": "text/csv", "json": "application/json"}
# The id makes a second download of the same file a new element, so that its script runs too.
_SAVE = """<script id="{id}">{{
const link = document.createElement("a");
link.href = URL.createObjectURL(new Blob([Uint8Array.from(atob("{data}"), c => c.charCodeAt(0))], {{type: "{type}"}}));
link.download = "{name}";
link.click();
}}</script>"""


def prepare() -> None:
    """Keep a place for the script. One inside a popover would run again whenever that is opened."""
    st.session_state["outbox slot"] = st.empty()


def button(label: str, content: Callable[[], str], file_name: str, **looks: Any) -> None:
    # The click may carry an address from before the typed value, so the settings are written to it again.
    if st.button(label, file_name, on_click=state.update, args=({},), icon=":material/download:", **looks):
        with faults.explained(), st.spinner("Writing…"):
            data, kind = b64encode(content().encode()).decode(), _TYPES[file_name.rpartition(".")[2]]
            script = _SAVE.format(id=secrets.token_hex(8), data=data, type=kind, name=file_name)
            st.session_state["outbox slot"].html(script, unsafe_allow_javascript=True)
