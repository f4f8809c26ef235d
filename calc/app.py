"""The page. Start it with `vramplan app` or `streamlit run calc/app.py`."""

from calc.ui import page

page.show()
