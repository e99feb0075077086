"""A trace as HTML, SVG, text and figures. Imports nothing heavy."""
