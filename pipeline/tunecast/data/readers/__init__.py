"""Reads rows from files as people save them. Cells stay text, and every row knows its line."""
