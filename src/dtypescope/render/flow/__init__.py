"""The Dtype flow diagram. `layout.lay_out` makes plain rows; `html`, `text` and `picture` paint them."""
