"""The Streamlit page: a thin front end on calc and calc.advice. docs/page.md describes it."""
