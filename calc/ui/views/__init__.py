"""One module for each tab of the page. Only the open one runs."""
